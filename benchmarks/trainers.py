"""One case through the real `fit`, or through a peer, in a fresh process."""

import dataclasses
import importlib
import json
import os
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import mindtrain
from benchmarks import bf16_stand_in
from benchmarks.harness import in_fresh_process
from benchmarks.peers import DEVICE, memory, unless_out_of_memory
from mindtrain.backends.launcher import (
    ALLOCATOR_VARIABLES,
    prefer_expandable_segments,
    restoring_variables,
)
from mindtrain.model.presets import from_preset
from mindtrain.tracking.metrics_file import read_metrics

LITGPT_PYTHON = os.environ.get("LITGPT_PYTHON", ".venv-litgpt/bin/python")


def measure(trainer: str, case: dict, env: dict | None = None) -> dict | None:
    """`speeds` in tokens per second, `peak_bytes` and `batch_size`; None if memory runs out.

    There is a speed for every `log_every` steps but the first of them, which warm up.
    """
    case = {"device": DEVICE} | case
    with restoring_variables(*ALLOCATOR_VARIABLES):
        prefer_expandable_segments()  # as the command does, and for the peers too
        if trainer == "mindtrain":
            return in_fresh_process("benchmarks.trainers", case, env)
        is_apart = trainer == "litgpt" and Path(LITGPT_PYTHON).exists()
        python = LITGPT_PYTHON if is_apart else sys.executable
        case |= {"trainer": trainer, "shape": shape_of(case["model"])}
        return in_fresh_process("benchmarks.peers", case, env, python=python)


def measure_what_fits(trainer: str, case: dict) -> dict | None:
    """With fewer rows at a time where need be, and the same global batch."""
    rows, global_batch = case["batch_size"], case["batch_size"] * case["grad_accum"]
    while rows:
        sizes = {"batch_size": rows, "grad_accum": global_batch // rows}
        if result := measure(trainer, case | sizes):
            return result
        rows = next((n for n in range(rows // 2, 0, -1) if global_batch % n == 0), 0)
    return None


def shape_of(preset: str) -> dict:
    model = from_preset(preset)
    return dataclasses.asdict(model) | {"ffn_size": model.ffn_width}


def fit(case: dict) -> dict:
    """Data loading, logging and an evaluation included, and on a CPU a save."""
    extras = ["torchao.optim"] * (case.get("optimizer") == "adamw8bit")
    for module in ("torch._dynamo", "mindtrain.training.trainer", *extras):
        importlib.import_module(module)
    from mindtrain.training.callbacks.checkpointing import Checkpointer

    device, case = case["device"], {"log_every": 1} | case
    before = memory("VmRSS", device)
    with (
        tempfile.TemporaryDirectory() as folder,
        # It writes gigabytes, and adds nothing to a card's peak.
        patch.object(Checkpointer, "_save") if device == "cuda" else nullcontext(),
    ):
        fixed = {"out_dir": folder, "tracker": "none", "train.eval_rows": 1}
        fixed |= {"tracking.picture": False, "force_precision": device == "cpu"}
        fixed |= {"keep_before_decay": device == "cpu"}
        trainer = mindtrain.Trainer(case | fixed)
        trainer.fit()
        records = [r for r in read_metrics(Path(folder)) if "loss" in r]
    return {
        "speeds": [r["tokens_per_s"] for r in records if r["step"] > case["log_every"]],
        "peak_bytes": memory("VmHWM", device) - before,
        "plan_error": trainer.run.plan.peak_bytes / memory("VmHWM", device) - 1,
        "batch_size": trainer.run.plan.micro_batch,  # it is halved when memory runs out
    }


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    if case["precision"] == "bf16" and bf16_stand_in.is_needed():
        bf16_stand_in.install()
    print(json.dumps(unless_out_of_memory(fit, case)))
