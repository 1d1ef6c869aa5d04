"""One micro-step of the real model, objective and recomputation, on tensors that have no memory.

The tensors are fake CPU ones. Fake CUDA ones abort a CPU build of torch, and meta ones know no
autocast. The operators here keep for the backward pass what CUDA's do, but for a wider
dropout mask.
"""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from mindtrain.data.batch import Batch
from mindtrain.data.rows import MAX_SEQUENCES
from mindtrain.model import attention, loss
from mindtrain.model.config import ModelConfig
from mindtrain.model.fusion import Function, fusing
from mindtrain.model.gpt import GPT, Head
from mindtrain.model.linear import WorkingCopies
from mindtrain.model.matrices import hidden_matrices
from mindtrain.model.recompute import Recomputation, apply_recomputation
from mindtrain.model.weights import load_model
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.contract import Objective, Start
from mindtrain.objectives.registry import make_objective
from mindtrain.planning.allocations import AllocationLog


@dataclass(frozen=True)
class Task:
    objective: ObjectiveConfig = ObjectiveConfig()  # noqa: RUF009
    is_packed: bool = False
    teacher: ModelConfig | None = None


@dataclass(frozen=True)
class MicroStep:
    model: ModelConfig
    rows: int
    length: int
    dtype: torch.dtype
    casts_weights: bool
    keeps_copies: bool
    recomputation: Recomputation
    compiled: bool
    device_type: str
    task: Task = Task()


class Moment(NamedTuple):
    activations: int
    loss_head: int
    finished: int  # parameters whose gradient is complete


@dataclass(frozen=True)
class Trace:
    moments: list[Moment]  # the peak between one finished gradient and the next
    flops: float


@functools.lru_cache(maxsize=256)
def trace(step: MicroStep) -> Trace:
    what, extra = step.recomputation, step.model.num_layers - 2
    if extra <= 3 or what.layers or what.mode == "segments":
        return _trace_every_block(step)
    # With all blocks alike, each figure is linear in their number, and the peak is at an end.
    two, three = (trace(replace(step, model=replace(step.model, num_layers=n))) for n in (2, 3))
    per_block = len(three.moments) - len(two.moments)
    tables = 0 if step.model.lora_rank else 1 + (step.model.positions == "learned")
    tail = 1 + per_block + tables  # from the first block on
    head = len(two.moments) - tail + 1
    pairs = zip(
        two.moments[:head] + two.moments[-tail:],
        three.moments[:head] + three.moments[-tail:],
        strict=True,
    )
    moments = [Moment(*(a + (b - a) * extra for a, b in zip(*pair, strict=True))) for pair in pairs]
    return Trace(moments, two.flops + (three.flops - two.flops) * extra)


def _trace_every_block(step: MicroStep) -> Trace:
    log = AllocationLog(
        step.device_type, torch.Size((step.model.vocab_size, step.model.hidden_size))
    )
    with FakeTensorMode(), _as_on_device(step), _without_collector():
        stored = step.dtype if step.casts_weights else torch.float32
        model = load_model(step.model, lambda name, shape: torch.empty(shape, dtype=stored))
        if step.keeps_copies:
            for copy in WorkingCopies(model, list(hidden_matrices(step.model)), step.dtype).copies:
                log.ignore(copy)
        _instrument(model, log)
        apply_recomputation(model, step.recomputation)
        objective = _started_objective(step, log)

        def forward(*inputs: Any, head: Head, **options: Any) -> Any:
            return model(*inputs, head=functools.partial(_watched, head, log), **options)

        with log, fusing(functools.partial(_as_if_fused, log)):
            ids = torch.zeros(step.rows, step.length, dtype=torch.long)
            packing = [ids.clone(), ids.new_zeros(step.rows, MAX_SEQUENCES)] * step.task.is_packed
            batch = Batch(ids, ids.clone(), ids.new_zeros(step.rows), *packing)
            casting = stored != step.dtype
            with torch.autocast(
                "cpu", step.dtype if casting else None, casting, cache_enabled=False
            ):
                sums = objective.sums(forward, batch)
            torch.stack([sums[term] for term in objective.weights]).sum().backward()
    return Trace(_moments(log, step.compiled), log.flops)


def _started_objective(step: MicroStep, log: AllocationLog) -> Objective:
    def teacher_weight(name: str, shape: torch.Size) -> Tensor:
        log.ignore(weight := torch.empty(shape, dtype=step.dtype))
        return weight

    teacher = (step.task.teacher, teacher_weight) if step.task.teacher else None
    objective = make_objective(step.task.objective, step.model, teacher)
    objective.start(Start(torch.device("cpu"), step.dtype, {}, 1, lambda _: None, lambda x: x))
    return objective


def _watched(head: Head, log: AllocationLog, *inputs: Any) -> dict[str, Tensor]:
    log.in_head = True
    results = head(*inputs)
    log.in_head = False
    return results


def _as_if_fused(log: AllocationLog, function: Function) -> Function:
    def call(*inputs: Any) -> Any:
        log.may_fuse = True
        results = function(*inputs)
        log.may_fuse = False
        return results

    return call


def _instrument(model: GPT, log: AllocationLog) -> None:
    def hand_over(parameter: Tensor) -> None:  # from here on it is the backend's to account for
        parameter.grad = None
        log.events.append(parameter.numel())

    def enter_half(module: nn.Module, inputs: Any) -> None:
        log.materialise(inputs[0])
        log.may_fuse = True

    def set_may_fuse(value: bool, *_: Any) -> None:
        log.may_fuse = value

    def leave_blocks(module: nn.Module, inputs: Any) -> None:
        log.materialise(inputs[0])
        log.may_fuse = False
        inputs[0].register_hook(lambda gradient: set_may_fuse(True))

    def enter_blocks(module: nn.Module, inputs: Any) -> None:
        inputs[0].register_hook(lambda gradient: set_may_fuse(False))

    for parameter in model.parameters():
        log.ignore(parameter)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(hand_over)
    for block in model.blocks:
        for half in block.children():
            half.register_forward_pre_hook(enter_half)
    model.blocks[0].register_forward_pre_hook(enter_blocks)
    model.norm.register_forward_pre_hook(leave_blocks)


def _moments(log: AllocationLog, compiled: bool) -> list[Moment]:
    peaks = [Moment(0, 0, 0)]
    live, finished = [0, 0], 0
    for event in log.events:
        if isinstance(event, int):
            finished += event
            peaks.append(Moment(live[0], live[1], finished))
        elif not (compiled and event[0].fusable):
            live[event[0].in_head] += event[0].size * event[1]
            if sum(live) > peaks[-1].activations + peaks[-1].loss_head:
                peaks[-1] = Moment(live[0], live[1], finished)
    return peaks


@contextmanager
def _as_on_device(step: MicroStep) -> Iterator[None]:
    """The two choices that the model makes by device: the loss's chunks, and grouped queries."""
    attend = attention.attend

    def with_repeated_heads(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return attend(q, k, v, scale)

    grouped = step.model.kv_heads < step.model.num_heads
    repeats = grouped and step.device_type == "cuda" and step.dtype == torch.float32
    with (
        patch.dict(loss.CHUNK_LOGITS, cpu=loss.CHUNK_LOGITS[step.device_type]),
        patch.object(attention, "attend", with_repeated_heads if repeats else attend),
    ):
        yield


@contextmanager
def _without_collector() -> Iterator[None]:
    """So that a trace is the same each time, and quicker."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
