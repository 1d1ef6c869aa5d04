"""`verify` on each backend. Every rank runs this: over NCCL on cards, and over gloo on a CPU."""

import os
from functools import partial

import torch.distributed as dist

import mindtrain
from benchmarks.gpu_check.results import Skipped, WrongNumbers
from benchmarks.gpu_check.runs import (
    SHIPPED,
    SMALL,
    forget_earlier_runs,
    require_package,
    require_setting,
)

STEPS = 3
ON_A_CARD = {"model": "minimind2-small", "num_layers": 2, "precision": "bf16", "batch_size": 2}
BACKENDS = {
    "ddp, fp32": {"backend": "ddp", "precision": "fp32"},
    "ddp": {"backend": "ddp"},
    "fsdp": {"backend": "fsdp"},
    "fairscale": {"backend": "fairscale"},
    "ZeRO-2": {"backend": "deepspeed", "zero_stage": 2},
    "ZeRO-3": {"backend": "deepspeed", "zero_stage": 3},
}
# Copies between a card and the host run beside the step, which a CPU cannot rehearse.
OFFLOADING = {
    "fsdp, offloaded": {"backend": "fsdp", "offload": "all"},
    "ZeRO-2, offloaded": {"backend": "deepspeed", "zero_stage": 2, "offload": "optimizer"},
}


def cases(device: str) -> dict:
    base = (ON_A_CARD if device == "cuda" else SMALL) | {"grad_accum": 2}
    found = {name: base | settings for name, settings in BACKENDS.items()}
    if device == "cuda":
        found |= {name: base | settings for name, settings in OFFLOADING.items()}
        found["ddp, compiled"] = SHIPPED | {"backend": "ddp", "compile": True}
    else:
        del found["ddp, fp32"]  # as all of them are there
    return {name: partial(check, settings | {"device": device}) for name, settings in found.items()}


def check(settings: dict) -> str:
    if settings["backend"] in ("deepspeed", "fairscale"):
        require_package(settings["backend"])
    if settings.get("zero_stage") == 3 and settings["device"] == "cuda" and os.getenv("NULL_CARD"):
        raise Skipped("needs real cards: DeepSpeed compares values that its ranks send each other")
    require_setting(settings["device"], compile=settings.get("compile", False))
    forget_earlier_runs()
    result = mindtrain.verify(settings, steps=STEPS)
    found = f"{dist.get_world_size()} rank(s) over {dist.get_backend()}: " + ", ".join(
        f"{name} {result[f'{name}_difference']:.1e} (limit {limit:g})"
        for name, limit in result["limits"].items()
    )
    if not result["ok"]:
        raise WrongNumbers(found)
    return found
