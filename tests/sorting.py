"""The task of examples/reinforcement, and a model that is only beginning to learn it."""

import runpy

import mindtrain
from tests.support import ROOT

EXAMPLES = ROOT / "examples/reinforcement"
QUIET = {"tracker": "none", "tracking.picture": False, "device": "cpu", "log_every": 1}
# The first of these rewards differs within nearly every group.
ROLLOUTS = QUIET | {
    "objective": "grpo",
    "reward": [f"{EXAMPLES / 'rewards.py'}:right_places", "exact=0.5"],
    "group_size": 3,
    "max_new_tokens": 6,
    "batch_size": 3,
    "train_steps": 5,
    "train.eval_rows": 5,
    "lr": 1e-3,
}


def write_task(folder, count):
    runpy.run_path(str(EXAMPLES / "sorting.py"))["write"](folder, count)
    return folder / "sort.jsonl", folder / "sort-pairs.jsonl"


def weak_start(data, out, steps=18, **settings):
    shape = {"model": "tiny", "hidden_size": 64, "vocab_size": 320, "max_seq_len": 32}
    recipe = {"objective": "sft", "packing": False, "batch_size": 32, "train_steps": steps}
    mindtrain.fit(QUIET | shape | recipe | {"data": data, "out_dir": out} | settings)
    return out
