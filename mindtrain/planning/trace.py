"""One micro-step of the real model, objective and recomputation, on tensors that have no memory.

The tensors are fake CPU ones. Fake CUDA ones abort a CPU build of torch, and meta ones know no
autocast. The kernels are those chosen for the planned device, whose operators work on any fake
tensor.
"""

import functools
import gc
import importlib
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.choice import Kernels, Workload, choose_kernels
from mindtrain.kernels.fusion import Function, fusing
from mindtrain.kernels.hardware import Hardware
from mindtrain.kernels.loss import Head
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt import GPT
from mindtrain.model.matrices import hidden_matrices
from mindtrain.model.weights import load_model
from mindtrain.model.workload import model_workload
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.contract import Objective, Start
from mindtrain.objectives.registry import make_objective
from mindtrain.planning.allocations import AllocationLog
from mindtrain.planning.fusing import after_fusing
from mindtrain.transforms.recompute import Recomputation, apply_recomputation
from mindtrain.transforms.working_copies import WorkingCopies


@dataclass(frozen=True)
class Task:
    objective: ObjectiveConfig = ObjectiveConfig()  # noqa: RUF009
    is_packed: bool = False
    teacher: ModelConfig | None = None

    def workload(self, model: ModelConfig, dtype: torch.dtype, tf32: bool = False) -> Workload:
        """Of a further model, such as the teacher, which sees the same rows and is not compiled."""
        return replace(model_workload(model, dtype), is_packed=self.is_packed, tf32=tf32)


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
    hardware: Hardware
    kernels: Kernels
    task: Task = Task()
    deterministic: bool = False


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
    tied_shape = torch.Size((step.model.vocab_size, step.model.hidden_size))
    log = AllocationLog(step.hardware, tied_shape, step.length, step.deterministic)
    if step.kernels.linear != "reference":  # its import builds real tensors
        importlib.import_module("mindtrain.kernels.float8")
    with FakeTensorMode(), _without_collector():
        stored = step.dtype if step.casts_weights else torch.float32
        model = load_model(
            step.model,
            lambda _, shape: torch.empty(shape, dtype=stored),
            "cpu",
            _traceable(step.kernels),
        )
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
            if step.task.is_packed and step.hardware.is_cuda:
                batch = replace(batch, bounds=ids.new_zeros(step.rows + 1, dtype=torch.int32))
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

    def kernels_for(model: ModelConfig) -> Kernels:
        return _traceable(choose_kernels(step.hardware, step.task.workload(model, step.dtype)))

    teacher = (step.task.teacher, teacher_weight) if step.task.teacher else None
    objective = make_objective(step.task.objective, step.model, teacher)
    cpu = torch.device("cpu")
    objective.start(Start(cpu, step.dtype, {}, 1, lambda _: None, lambda x: x, kernels_for))
    return objective


def _traceable(kernels: Kernels) -> Kernels:
    """On CPU tensors torch's norm is not fused. The lean one keeps what CUDA's kernel does."""
    return replace(kernels, norm="lean") if kernels.norm == "fused" else kernels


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
        for result in results:
            log.materialise(result)
        return results

    return call


def _instrument(model: GPT, log: AllocationLog) -> None:
    def hand_over(parameter: Tensor) -> None:  # from here on it is the backend's to account for
        parameter.grad = None
        log.finish_gradient(parameter.numel())

    def between_blocks(is_first: bool, is_last: bool, module: nn.Module, inputs: Any) -> None:
        """Each block is compiled by itself, so what passes between two of them is stored."""

        def on_gradient(gradient: Tensor) -> None:
            log.materialise(gradient)
            log.may_fuse = not is_first

        log.materialise(inputs[0])
        log.may_fuse = not is_last
        inputs[0].register_hook(on_gradient)

    for parameter in model.parameters():
        log.ignore(parameter)
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(hand_over)
    for module in (*model.blocks, model.norm):
        ends = module is model.blocks[0], module is model.norm
        module.register_forward_pre_hook(functools.partial(between_blocks, *ends))


def _moments(log: AllocationLog, compiled: bool) -> list[Moment]:
    stored = after_fusing(log.allocations, log.unfused_times) if compiled else log.allocations
    # Each is a time, then changes to the three figures. What dies at a time outlives what is born.
    changes: list[tuple[float, int, int, int]] = [
        (time, 0, 0, size) for time, size in log.gradients
    ]
    for allocation in stored:
        sizes = (0, allocation.size) if allocation.in_head else (allocation.size, 0)
        changes += [(allocation.born, *sizes, 0), (allocation.died + 0.5, -sizes[0], -sizes[1], 0)]
    peaks, now = [Moment(0, 0, 0)], Moment(0, 0, 0)
    for _, *change in sorted(changes):
        now = Moment(*map(operator.add, now, change))
        if now.finished > peaks[-1].finished:
            peaks.append(now)
        elif sum(now) > sum(peaks[-1]):
            peaks[-1] = now
    return peaks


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
