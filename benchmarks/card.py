"""The speed and memory of `fit` on one card: python -m benchmarks.card [CASE...]"""

import statistics
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

import mindtrain
from benchmarks.gpu_check.runs import forget_earlier_runs
from benchmarks.harness import machine
from mindtrain.planning.cards import recognise_card
from mindtrain.tracking.metrics_file import read_metrics
from mindtrain.training.callbacks.checkpointing import Checkpointer

_FAST = {"precision": "bf16", "compile": True, "memory_budget": "auto"}
_LLAMA = _FAST | {"model": "llama-1b", "max_seq_len": 2048, "global_batch": 16}
# The settings, and the steps in each record. The first record warms up. A depth would otherwise
# fit its vocabulary and batch to the small built-in sample.
CASES = {
    "rtx3090": ({"config": "rtx3090.yaml"}, 5),
    "uncompiled": ({"config": "rtx3090.yaml", "compile": False}, 5),
    "rtx3090-104m": ({"config": "rtx3090-104m.yaml"}, 2),
    "rtx3090-moe": ({"config": "rtx3090-moe.yaml"}, 2),
    "2xh100": ({"config": "2xh100.yaml"}, 2),
    "depth-8": (_FAST | {"depth": 8, "vocab_size": 16384, "global_batch": 96}, 5),
    "depth-12": (_FAST | {"depth": 12, "vocab_size": 32768, "global_batch": 256}, 2),
    "depth-20": (_FAST | {"depth": 20, "vocab_size": 32768, "global_batch": 96}, 1),
    "llama-1b": (_LLAMA, 2),
    "fp8": (_LLAMA | {"precision": "fp8"}, 2),
}
_RECORDS = 4
_QUIET = {"tracker": "none", "tracking.picture": False, "train.eval_rows": 1}
_QUIET |= {"keep_best": False, "keep_before_decay": False}


def measure(settings: dict, steps: int) -> str:
    forget_earlier_runs()
    settings = settings | _QUIET | {"train_steps": _RECORDS * steps, "log_every": steps}
    with tempfile.TemporaryDirectory() as folder, patch.object(Checkpointer, "_save"):
        trainer = mindtrain.Trainer(settings | {"out_dir": folder})
        trainer.fit()
        records = [r for r in read_metrics(Path(folder)) if "loss" in r and r["step"] > steps]
    plan, speed = trainer.run.plan, statistics.median(r["tokens_per_s"] for r in records)
    used, card = torch.cuda.max_memory_allocated(), recognise_card(torch.cuda.get_device_name())
    flops = speed * plan.model.flops_per_token(plan.length)
    share = f"{flops / card.flops('bf16'):.0%} of the peak in bf16" if card else "an unknown card"
    return (
        f"{plan.micro_batch} × {plan.length} × {plan.accumulation}: {speed:,.0f} tokens/s, "
        f"{share}, {used / 2**30:.1f} GiB, the plan {plan.tensor_bytes / used - 1:+.1%}"
    )


if __name__ == "__main__":
    if not torch.cuda.is_available() or set(sys.argv[1:]) - CASES.keys():
        sys.exit(f"This needs a GPU. The cases are {', '.join(CASES)}.")
    print(machine())
    for name in sys.argv[1:] or CASES:
        print(f"{name:<14}{measure(*CASES[name])}", flush=True)
