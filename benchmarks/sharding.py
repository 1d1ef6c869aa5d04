"""Bytes per parameter on each rank, beside theory: python -m benchmarks.sharding [RANKS]"""

import gc
import json
import sys

import torch
from torch.distributed.tensor import DTensor

from benchmarks.harness import in_fresh_process, machine
from benchmarks.steps import bare_step
from mindtrain.backends.config import BackendConfig
from mindtrain.model.presets import from_preset


def theory(n: int) -> dict:
    """In bf16. DeepSpeed's 16-bit weights have fp32 masters, which count as optimizer state."""
    return {
        "ddp": ({"name": "ddp"}, (4, 4, 8)),
        "fairscale": ({"name": "fairscale"}, (4, 4 / n, 8 / n)),
        "ZeRO-1": ({"zero_stage": 1}, (2, 4, 12 / n)),
        "ZeRO-2": ({"zero_stage": 2}, (2, 4 / n, 12 / n)),
        "ZeRO-3": ({"zero_stage": 3}, (2 / n, 4 / n, 12 / n)),
        "fsdp": ({"name": "fsdp"}, (4 / n, 4 / n, 8 / n)),
    }


def storages(tensors) -> dict[int, int]:
    plain = (t.to_local() if isinstance(t, DTensor) else t for t in tensors if t is not None)
    found = (t.untyped_storage() for t in plain if not t.is_meta)
    return {storage.data_ptr(): storage.nbytes() for storage in found}


def census(backend) -> list[int]:
    """Every live tensor of the process: parameters, all else, optimizer state."""
    gc.collect()
    alive = [o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)]
    everything = storages([*alive, *(t.grad for t in alive if t.is_leaf)])
    if hasattr(backend, "engine"):
        weights = storages(getattr(p, "ds_tensor", p) for p in backend.engine.parameters())
    else:
        weights = storages(backend.parameters.values())
    state = backend.optimizer.state
    optimizer = storages([*state, *(t for slots in state.values() for t in slots.values())])
    optimizer = {key: size for key, size in optimizer.items() if key not in weights}
    rest = {key: size for key, size in everything.items() if key not in weights | optimizer}
    return [sum(part.values()) for part in (weights, rest, optimizer)]


def measure(settings: dict) -> None:
    model, counted = from_preset("minimind2-small"), []
    config = BackendConfig(**settings, precision="bf16", force_precision=True)
    with bare_step(config, model, rows=1, length=4) as (backend, step):
        for _ in range(2):  # counted after the backward pass, before the update
            step(on_progress=lambda _: counted.append(census(backend)))
        largest = map(max, zip(*backend.world.gather(counted[-1]), strict=True))
        if backend.world.rank == 0:
            parameters = backend.job.model.count_parameters()
            print(json.dumps([size / parameters for size in largest]))


def main(ranks: int) -> None:
    print(f"{machine()}\nminimind2-small in bf16 on {ranks} ranks: measured (theory)")
    print(f"{'':<11}{'parameters':<15}{'gradients, buffers':<20}optimizer")
    for name, (settings, expected) in theory(ranks).items():
        measured = in_fresh_process("benchmarks.sharding", settings, ranks=ranks)
        cells = [f"{m:.2f} ({e:.2f})" for m, e in zip(measured, expected, strict=True)]
        print(f"{name:<11}{cells[0]:<15}{cells[1]:<20}{cells[2]}", flush=True)


if __name__ == "__main__":
    argument = json.loads(sys.argv[1]) if sys.argv[1:] else 2
    measure(argument) if isinstance(argument, dict) else main(argument)
