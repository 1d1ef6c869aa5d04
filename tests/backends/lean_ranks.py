"""The lean switches on every backend. As a program: runs the numbered cases, on each rank."""

import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from mindtrain.backends.base import Job
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.registry import make_backend, open_world
from mindtrain.objectives.base import Pretraining
from mindtrain.objectives.loss import Loss
from mindtrain.optim.base import optimizer_spec
from mindtrain.training.trainer import accumulate_and_update
from mindtrain.transforms.lora import with_new_adapters
from mindtrain.transforms.storage import quantizing, with_storage
from tests.backends.conformance import (
    BACKENDS,
    LENGTH,
    MICRO_BATCH,
    MODELS,
    OPTIM,
    ROWS,
    export,
    global_batch,
    share,
)

STEPS = 6
# The model, its storage, and the optimizer.
RECIPES = {
    "bf16": ("untied", "bf16", "adamw"),
    "bf16-8bit": ("moe", "bf16", "adamw8bit"),
    "bf16-muon": ("dense", "bf16", "muon"),
    "bf16-one-row": ("dense", "bf16", "adamw"),  # so few tokens that the head's product waits
    "nf4": ("lora", "nf4", "adamw"),
    "fp32": ("moe", "fp32", "adamw"),
}
PARKED = {"offload_activations": True}
WAYS = BACKENDS | {
    "tensor": {"name": "fsdp", "tensor_parallel": 2},
    "context-parked": {"name": "fsdp", "context_parallel": 2, **PARKED},
    "zero3-parked": BACKENDS["zero3"] | PARKED,
    "ddp-offload": {"name": "ddp", "offload": "all"},
    "ddp-in-backward": {"name": "ddp", "step_in_backward": True, **PARKED},
}


@contextmanager
def built(settings, recipe, saved=None):
    name, storage, optimizer = RECIPES[recipe]
    is_quantized = storage == "nf4"
    spec = with_storage(MODELS[name], *(("bf16", storage) if is_quantized else (storage,)))
    optim = replace(OPTIM, name=optimizer, param_dtype="fp32" if is_quantized else storage)
    with open_world(BackendConfig(**settings, device="cpu")) as (config, world):
        rows = 1 if "one-row" in recipe else MICRO_BATCH
        accumulation = ROWS // rows // world.size * config.row_ranks
        job = Job(spec, optimizer_spec(optim), rows, LENGTH, accumulation)
        backend = make_backend(config, world, job)
        backend.validate()
        new = with_new_adapters(quantizing(spec.initial_weights(0), spec, world.device), spec, 0)
        backend.setup((lambda name, _: saved[f"model/{name}"].clone()) if saved else new)
        if saved:
            backend.import_state(saved)
        yield backend


def train(backend, steps):
    loss, world, records = Loss(Pretraining(), backend.job.model), backend.world, []
    for step in steps:
        parts = share(global_batch(step), world)
        batches = [batch for part in parts for batch in part.split(backend.job.micro_batch)]
        result = accumulate_and_update(backend, loss, batches, OPTIM.lr, seed=step)
        records.append(result.metrics(loss, world))
    return records, export(backend)


def run_case(settings, recipe):
    with built(settings, recipe) as backend:
        first = dict(export(backend))
        early, halfway = train(backend, range(STEPS // 2))
        late, final = train(backend, range(STEPS // 2, STEPS))
    with built(settings, recipe, halfway) as backend:
        resumed, again = train(backend, range(STEPS // 2, STEPS))
    is_identical = resumed == late and all(again[key].equal(final[key]) for key in final)
    return {"records": early + late, "first": first, "final": dict(final), "resumes": is_identical}


if __name__ == "__main__":
    folder, cases = json.loads(sys.argv[1])
    for way, recipe in cases:
        print(way, recipe, file=sys.stderr)
        result = run_case(WAYS[way], recipe)
        if torch.distributed.get_rank() == 0:
            torch.save(result, Path(folder) / f"{way}-{recipe}.pt")
