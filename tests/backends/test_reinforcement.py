"""Sampling and rewards on several ranks, against one process."""

import json
import signal

import pytest

import mindtrain
from tests.launching import assert_all_end, torchrun, wait_for_steps
from tests.support import assert_identical_runs, last_checkpoint, records, series

pytestmark = pytest.mark.slow
# The second of three groups spans the two ranks.
GRPO = {"kl_coef": 0.05, "global_batch": 3, "batch_size": 1}
RECIPES = {
    "grpo": GRPO,
    "lone prompt": {"global_batch": 1, "batch_size": 1, "policy_loss": "gspo", "rollout_epochs": 2},
    "ppo": GRPO | {"objective": "ppo", "minibatch_size": 5, "samples_per_pass": 2},
    "lora": GRPO | {"objective": "ppo", "lora_rank": 2},
}
PAIRS = {
    name: {"objective": name, "global_batch": 3, "batch_size": 1}
    for name in ("kto", "orpo", "reward")
}
DDP, FSDP, ZERO3 = {"backend": "ddp"}, {"backend": "fsdp"}, {"zero_stage": 3}
CASES = [
    *((name, backend) for name in (*RECIPES, *PAIRS) for backend in (DDP, FSDP, ZERO3)),
    *(
        ("grpo", backend)
        for backend in ({"zero_stage": 1}, {"zero_stage": 2}, {"backend": "fairscale"})
    ),
    *(("ppo", {axis: 2}) for axis in ("tensor_parallel", "context_parallel")),
    ("ppo", {"zero_stage": 2}),
]


def words(settings):
    pairs = (
        (key, value if isinstance(value, list) else [value]) for key, value in settings.items()
    )
    return ["fit", *(str(word) for key, values in pairs for word in (f"--{key}", *values))]


@pytest.fixture(scope="module")
def runs(sorter, tmp_path_factory):
    folder, (rollouts, pairs) = tmp_path_factory.mktemp("ranks"), sorter
    offline = {
        k: v for k, v in rollouts.items() if k not in ("reward", "group_size", "max_new_tokens")
    }
    recipes = {name: rollouts | own for name, own in RECIPES.items()}
    recipes |= {
        name: offline | own | {"data": pairs, "max_seq_len": 48} for name, own in PAIRS.items()
    }
    lines = [words(recipes[n] | b | {"out_dir": folder / str(i)}) for i, (n, b) in enumerate(CASES)]
    with torchrun(2, "tests.backends.fits", json.dumps(lines)) as job:
        for name, recipe in recipes.items():
            mindtrain.fit(recipe | {"out_dir": folder / name})
        job.finish(500)
    return folder


@pytest.mark.parametrize("number", range(len(CASES)), ids=lambda number: str(CASES[number]))
def test_five_steps_follow_one_process(number, runs):
    alone, together = runs / CASES[number][0], runs / str(number)
    assert len(records(together)) == 5 and min(series(alone, "grad_norm")) > 0
    for key in ("loss", "grad_norm", "reward", "kl", "entropy", "tokens", "val_reward", "val_loss"):
        assert series(together, key) == pytest.approx(series(alone, key), rel=1e-4, abs=1e-5), key
    assert max(series(together, "logprob_gap"), default=0) < 1e-5


def test_a_killed_run_resumes_bit_for_bit(sorter, tmp_path):
    settings = sorter[0] | GRPO | FSDP | {"train_steps": 30, "checkpoint_every": 2}
    with torchrun(2, "mindtrain", *words(settings | {"out_dir": tmp_path / "killed"})) as job:
        wait_for_steps(tmp_path / "killed", 7)
        ranks = job.children()
        for rank in ranks:
            rank.send_signal(signal.SIGKILL)
        assert_all_end(ranks)
    assert last_checkpoint(tmp_path / "killed").name < "step-00000030"
    lines = [
        ["fit", "--resume", str(tmp_path / "killed")],
        words(settings | {"out_dir": tmp_path / "whole"}),
    ]
    torchrun(2, "tests.backends.fits", json.dumps(lines)).finish()
    assert_identical_runs(tmp_path / "whole", tmp_path / "killed")


def test_a_reward_that_fails_on_one_rank_saves_and_stops_all(sorter, tmp_path):
    (file := tmp_path / "r.py").write_text(
        "import os\ndef f(prompts, trainer_state):\n"
        "    assert (os.environ['RANK'], trainer_state.global_step) != ('1', 2)\n"
        "    return list(range(len(prompts)))"
    )
    settings = sorter[0] | GRPO | ZERO3 | {"reward": file, "out_dir": tmp_path / "run"}
    said = torchrun(2, "mindtrain", *words(settings)).finish(succeeds=False)[1]
    assert said.count("raised AssertionError in line 3") == 1
    assert last_checkpoint(tmp_path / "run").name == "step-00000002"
