"""A large model's shipped config: its numbers at a small size, and its memory at the real one."""

import time
from dataclasses import replace
from functools import partial

import torch

import mindtrain
from benchmarks.gpu_check.results import Failed, Skipped, WrongNumbers
from benchmarks.gpu_check.runs import SMALL, forget_earlier_runs, require_package
from mindtrain.backends.memory import free_host_memory, free_memory
from mindtrain.backends.registry import make_backend, open_world, without_broken_kernels
from mindtrain.console import format_bytes
from mindtrain.constants import MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.objectives.loss import Loss
from mindtrain.planning.plan import Plan
from mindtrain.training.assembly import plans
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.trainer import accumulate_and_update

TOLERANCE = 0.05
_SHORT_STEP = {"batch_size": 1, "grad_accum": 2, "compile": False, "memory_budget": None}
_DOCUMENT = 64  # tokens, as a plan assumes for packed rows


def cases_of(config: str, device: str, **variants: dict) -> dict:
    """`variants` are further settings, each of which is checked too."""
    base = {"config": config, "device": device} | _SHORT_STEP
    each = {"as shipped": {}} | {name.replace("_", " "): more for name, more in variants.items()}
    found = {f"numbers, {name}": partial(numbers, base | more) for name, more in each.items()}
    for name, more in each.items() if device == "cuda" else ():
        found[f"memory, {name}"] = partial(memory, base | more)
    return found


def numbers(settings: dict) -> str:
    require_package("torchao")
    forget_earlier_runs()
    on_a_card = {"hidden_size": 256, "max_seq_len": 256} if settings["device"] == "cuda" else {}
    result = mindtrain.verify(settings | SMALL | on_a_card | {"objective": "pretrain"}, steps=3)
    found = ", ".join(
        f"{name} {result[f'{name}_difference']:.1e} (limit {limit:g})"
        for name, limit in result["limits"].items()
    )
    if not result["ok"]:
        raise WrongNumbers(found)
    return found


def memory(settings: dict) -> str:
    """With random weights and tokens, and no checkpoint, which would take most of the time."""
    require_package("torchao")
    forget_earlier_runs()
    inputs = Inputs(settings)
    config = plans.with_global_batch(inputs.config, 1)
    with open_world(config.backend) as (switches, world):
        plan = plans.make_plan(config, inputs, switches, world)
        if plan.peak_bytes > free_memory(world) or plan.footprint.host > free_host_memory():
            sizes = map(format_bytes, (plan.peak_bytes, plan.footprint.host))
            raise Skipped("needs {} on the card, and {} on the host".format(*sizes))
        world = without_broken_kernels(world, [plan.backend.workload])
        backend = make_backend(switches, world, plan.job)
        torch.cuda.reset_peak_memory_stats()
        backend.setup(partial(_random_weight, plan))
        loss, batches = Loss(inputs.objective, plan.model), [_batch(plan)] * plan.accumulation
        for step in range(1 if plan.length > 8192 else 2):
            began = time.perf_counter()
            result = accumulate_and_update(backend, loss, batches, 1e-5, seed=step)
            is_finite = bool(result.applied)
        speed = plan.global_batch * plan.length / (time.perf_counter() - began)
        used, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    error = plan.tensor_bytes / used - 1
    found = (
        f"planned {format_bytes(plan.tensor_bytes)}, used {format_bytes(used)}: {error:+.1%} "
        f"(limit {TOLERANCE:.0%}), {format_bytes(reserved)} reserved; {speed:,.0f} tokens/s"
    )
    if abs(error) > TOLERANCE or world.hardware.failed:
        raise Failed(f"{found}; failed kernels: {sorted(world.hardware.failed)}")
    if not is_finite:
        raise WrongNumbers(f"the gradient is not finite. {found}")
    return found


def _random_weight(plan: Plan, name: str, shape: torch.Size) -> torch.Tensor:
    """Drawn on the card, where billions take a second."""
    dtype = plan.model.parameters[name].dtype
    if not dtype.is_floating_point:
        return torch.randint(127, shape, dtype=dtype, device="cuda")
    spread = 1e-4 if name.endswith("_scales") else 0.02
    values = torch.empty(shape, dtype=dtype, device="cuda")
    return values.fill_(1) if len(shape) == 1 else values.normal_(std=spread)


def _batch(plan: Plan) -> Batch:
    ids = torch.randint(plan.model.vocab_size, (plan.micro_batch, plan.length))
    batch = Batch(ids, ids.roll(-1, 1), torch.full((plan.micro_batch,), plan.length))
    if not plan.task.is_packed:
        return batch
    document = max(_DOCUMENT, plan.length // MAX_SEQUENCES)
    positions = (torch.arange(plan.length) % document).expand_as(ids).contiguous()
    sequences = torch.zeros(plan.micro_batch, MAX_SEQUENCES, dtype=torch.long)
    return replace(batch, positions=positions, sequences=sequences)
