"""One case through the real `fit`, or through a peer, in a fresh process."""

import dataclasses
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import mindtrain
from benchmarks import bf16_stand_in
from benchmarks.harness import in_fresh_process
from benchmarks.peers import DEVICE, memory
from mindtrain.model.presets import from_preset
from mindtrain.tracking.metrics_file import read_metrics

LITGPT_PYTHON = os.environ.get("LITGPT_PYTHON", ".venv-litgpt/bin/python")


def measure(trainer: str, case: dict, env: dict | None = None) -> dict:
    """`speeds`, in tokens per second for each step after the first, and `peak_bytes`."""
    if trainer == "mindtrain":
        return in_fresh_process("benchmarks.trainers", case, env)
    python = LITGPT_PYTHON if trainer == "litgpt" else sys.executable
    case = case | {"trainer": trainer, "shape": shape_of(case["model"])}
    return in_fresh_process("benchmarks.peers", case, env, python=python)


def shape_of(preset: str) -> dict:
    model = from_preset(preset)
    return dataclasses.asdict(model) | {"ffn_size": model.ffn_width}


def fit(case: dict) -> dict:
    """Data loading, logging, an evaluation and a save included."""
    extras = ["torchao.optim"] * (case.get("optimizer") == "adamw8bit")
    for module in ("torch._dynamo", "mindtrain.training.fit", *extras):
        importlib.import_module(module)
    before = memory("VmRSS")
    with tempfile.TemporaryDirectory() as folder:
        fixed = {"out_dir": folder, "log_every": 1, "tracker": "none", "train.eval_rows": 1}
        mindtrain.fit(case | fixed | {"force_precision": DEVICE == "cpu"})
        speeds = [r["tokens_per_s"] for r in read_metrics(Path(folder)) if "loss" in r]
    return {"speeds": speeds[1:], "peak_bytes": memory("VmHWM") - before}


if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    if case["precision"] == "bf16" and bf16_stand_in.is_needed():
        bf16_stand_in.install()
    print(json.dumps(fit(case)))
