"""GRPO and PPO: the sampler against the trainer, and a resumed run against an unstopped one."""

import runpy
from functools import cache, partial
from pathlib import Path

from benchmarks.gpu_check.results import WrongNumbers
from benchmarks.gpu_check.runs import command, new_folder
from benchmarks.gpu_check.stages.fit import resumes
from mindtrain.tracking.metrics_file import read_metrics

EXAMPLES = Path(__file__).parents[3] / "examples/reinforcement"
LIMITS = {"fp32": 1e-3, "bf16": 0.05}
_QUIET = {"tracker": "none", "tracking.picture": False, "log_every": 1}


def cases(device: str) -> dict:
    if device == "cpu":
        return {"grpo, fp32": partial(agrees, device, "grpo", "fp32")}
    found = {f"{o}, {p}": partial(agrees, device, o, p) for o in ("grpo", "ppo") for p in LIMITS}
    return found | {"resume": lambda: resumes(settings(device, "grpo", "bf16"))}


@cache
def weak_start(device: str) -> dict:
    runpy.run_path(str(EXAMPLES / "sorting.py"))["write"](folder := new_folder(), 1000)
    common = _QUIET | {"data": folder / "sort.jsonl", "device": device, "batch_size": 16}
    recipe = {"objective": "sft", "model": "tiny", "vocab_size": 320, "max_seq_len": 32}
    command("fit", common | recipe | {"train_steps": 18, "out_dir": folder / "start"})
    return common | {"init_from": folder / "start"}


def settings(device: str, objective: str, precision: str) -> dict:
    recipe = {"objective": objective, "precision": precision, "kl_coef": 0.02, "train_steps": 5}
    reward = {"reward": f"{EXAMPLES / 'rewards.py'}:right_places", "max_new_tokens": 8}
    return weak_start(device) | recipe | reward


def agrees(device: str, objective: str, precision: str) -> str:
    command("fit", settings(device, objective, precision) | {"out_dir": (run := new_folder())})
    steps = [record for record in read_metrics(run) if "loss" in record]
    gap, limit = max(record["logprob_gap"] or 0 for record in steps), LIMITS[precision]
    found = f"the sampler's log-probabilities are within {gap:.1e} (limit {limit:g})"
    if not gap <= limit or not all(r["grad_norm"] and r["logprob_gap"] is not None for r in steps):
        raise WrongNumbers(f"{found}; the gradient norms are {[r['grad_norm'] for r in steps]}")
    return found
