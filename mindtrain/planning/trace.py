"""One micro-step of the real model, objective and recomputation, on tensors that have no memory.

The tensors are fake CPU ones. Fake CUDA ones abort a CPU build of torch, and meta ones know no
autocast. The kernels are those chosen for the planned device, whose operators work on any fake
tensor.
"""

import functools
import gc
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from mindtrain.backends.chain import BlockChain
from mindtrain.backends.parking import Parking
from mindtrain.backends.transfers import Transfer, Transfers
from mindtrain.constants import MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.kernels.choice import Kernels, Workload, choose_kernels
from mindtrain.kernels.fusion import Function, fusing
from mindtrain.kernels.hardware import Hardware
from mindtrain.kernels.loss import Head
from mindtrain.kernels.sums import SUMMED_IN_PLACE
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import materialize
from mindtrain.objectives.base import Context, Objective, Pretraining, RowForm
from mindtrain.objectives.language_model import LanguageModel
from mindtrain.objectives.loss import Loss
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.planning.allocations import AllocationLog, after_fusing
from mindtrain.planning.sampling import RewardSize
from mindtrain.transforms.recompute import Recomputation, apply_recomputation
from mindtrain.transforms.storage import frozen_dtype, upcast_when_used
from mindtrain.transforms.tiling import tile_mlps
from mindtrain.transforms.working_copies import WorkingCopies


class TraceError(ConfigError):
    """The user's model or objective does not run on tensors without values."""


@dataclass(frozen=True)
class Task:
    make_objective: Callable[[], Objective] = Pretraining  # each trace starts a fresh one
    is_packed: bool = False
    sequences_per_example: int = 1  # 2 for preference pairs, whose rows are twice as long
    extra_models: tuple[tuple[str, ModelSpec], ...] = ()
    document_length: int = 64  # the mean in packed rows that a plan allows for without the data
    rollouts: PolicyConfig | None = None
    reward_models: tuple[RewardSize, ...] = ()

    def workload(
        self, spec: ModelSpec, dtype: torch.dtype, tf32: bool = False, decodes: bool = False
    ) -> Workload:
        """An extra model, such as a teacher, sees the same rows and is not compiled."""
        if decodes:
            return replace(spec.workload(dtype), decodes=True, tf32=tf32)
        return replace(spec.workload(dtype), is_packed=self.is_packed, tf32=tf32)


@dataclass(frozen=True)
class MicroStep:
    model: ModelSpec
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
    block_passes: int = 0
    offloads_activations: bool = False
    sums_in_place: bool = False
    row_form: RowForm = "fixed"
    data_size: int = 1


class Moment(NamedTuple):
    activations: int
    loss_head: int
    finished: int  # parameters whose gradient is complete
    latest: int = 0  # those of them in the last tensor to be finished


@dataclass(frozen=True)
class Trace:
    moments: list[Moment]  # the peak between one finished gradient and the next
    flops: float
    handovers: list[Moment]  # where each of those spans starts, and a backend takes the gradient


@functools.lru_cache(maxsize=256)
def trace(step: MicroStep) -> Trace:
    spec, what, extra = step.model, step.recomputation, step.model.num_blocks - 2
    if extra <= 3 or what.layers or what.mode == "segments" or not spec.has_identical_blocks:
        return _trace_blocks(step, spec.num_blocks)
    # With all blocks alike, each figure is linear in their number, and the peak is near an end.
    two, three = _trace_blocks(step, 2), _trace_blocks(step, 3)
    per_block = len(three.moments) - len(two.moments)
    tables = sum(spec.parameters[name].is_trained for name in spec.names_with_role("embedding"))
    tail = 1 + per_block + tables  # from the first block on
    head = len(two.moments) - tail + 1

    def grown(moment: Moment, before: Moment, after: Moment, times: int) -> Moment:
        more = Moment(*(m + (b - a) * times for m, a, b in zip(moment, before, after, strict=True)))
        # Further blocks' inputs are on the host, which the plan counts apart.
        return moment._replace(finished=more.finished) if step.offloads_activations else more

    def extended(short: list[Moment], long: list[Moment]) -> list[Moment]:
        """Returns the moments of the last two blocks and of the first two."""
        last = [*zip(short[:head], long[:head], strict=True)]
        first = [*zip(short[-tail:], long[-tail:], strict=True)]
        return [
            *(grown(b, a, b, extra - 1) for a, b in last),
            *(grown(m, *last[-1], extra - 1) for m in long[head : head + per_block]),
            *(grown(m, *first[0], extra - 1) for m in long[-tail - per_block : -tail]),
            *(grown(b, a, b, extra - 1) for a, b in first),
        ]

    flops = two.flops + (three.flops - two.flops) * extra
    return Trace(
        extended(two.moments, three.moments), flops, extended(two.handovers, three.handovers)
    )


def _trace_blocks(step: MicroStep, count: int) -> Trace:
    """Traces the model cut down to its first `count` blocks."""
    spec = step.model
    packing = step.task.is_packed, step.task.document_length
    log = AllocationLog(
        step.hardware, spec.embedding_shape, step.length, step.deterministic, *packing
    )
    if step.kernels.linear not in ("reference", None):  # its import builds real tensors
        importlib.import_module("mindtrain.kernels.float8")
    model, objective = spec.empty_model(_traceable(step.kernels)), step.task.make_objective()
    del spec.blocks_of(model)[count:]
    try:
        # The buffers of a user's model are real tensors.
        with FakeTensorMode(allow_non_fake_inputs=True), _without_garbage_collection():
            _run_micro_step(step, model, objective, log)
    except Exception as error:  # the user's code may raise anything
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        raise TraceError(
            f"The memory cannot be predicted, because a step does not run on tensors without "
            f"values ({cause}). `fit` works without --memory-budget and --report-memory."
        ) from error
    peaks, handovers = _moments(log, step.compiled)
    return Trace(peaks, log.flops, handovers)


def _run_micro_step(
    step: MicroStep, model: nn.Module, objective: Objective, log: AllocationLog
) -> None:
    spec, blocks = step.model, step.model.blocks_of(model)

    def blank(name: str, shape: torch.Size) -> Tensor:
        stored = spec.parameters[name].dtype
        is_cast = step.casts_weights and stored.is_floating_point
        return torch.empty(shape, dtype=step.dtype if is_cast else stored)

    def precision() -> AbstractContextManager[Any]:
        casting = step.dtype != torch.float32 and (spec.needs_autocast or not step.casts_weights)
        return torch.autocast("cpu", step.dtype if casting else None, casting, cache_enabled=False)

    materialize(model, blank, "cpu", log.ignore)
    if step.keeps_copies:
        names = [n for n, _ in model.named_parameters() if spec.parameters[n].role == "hidden"]
        for copy in WorkingCopies(model, names, step.dtype).copies:
            log.ignore(copy)
    if not step.casts_weights:
        upcast_when_used(model, spec, step.dtype)
    if step.offloads_activations:
        tile_mlps(model)
    apply_recomputation(model, spec, step.recomputation)
    parking = Parking(_Transfers(log)) if step.offloads_activations else None
    chain = (
        _Chain(blocks, torch.device("cpu"), precision, parking, not spec.has_chained_blocks)
        if step.block_passes
        else None
    )
    if parking and not chain:
        parking.park_inputs_of(blocks)
    # A chain's backward pass comes to a tied embedding twice. Only the second time counts.
    early = {model.get_parameter(name) for name in spec.names_with_role("embedding") if chain}
    tables = (*spec.names_with_role("embedding"), *spec.names_with_role("head"))
    for table in map(model.get_parameter, tables if step.sums_in_place else ()):
        if table.requires_grad:  # This is a later micro-batch, and the footprint has that gradient.
            table.grad, SUMMED_IN_PLACE[table] = torch.empty_like(table), int
            log.ignore(table.grad)
    _instrument(model, blocks, log, early)

    def forward(*inputs: Any, head: Head, **options: Any) -> Any:
        return model(*inputs, head=functools.partial(_logging_head, head, log), **options)

    extras = {name: _extra_model(extra, step, log) for name, extra in step.task.extra_models}
    inference: Any = functools.partial(nullcontext, LanguageModel(forward))
    context = Context(torch.device("cpu"), None, inference, extras, list, 1, lambda x: x)
    objective.start(replace(context, row_form=step.row_form, data_size=step.data_size))
    loss = Loss(objective, spec)
    with log, fusing(functools.partial(_as_if_fused, log)):
        batch = objective.traced_batch(_example_batch(step), step.rows)
        if batch.positions is not None and step.hardware.is_cuda:  # as Batch.to adds them
            bounds = batch.positions.new_zeros(step.rows + 1, dtype=torch.int32)
            batch = replace(batch, bounds=bounds)
        with precision():
            sums = loss.sums(forward, batch)
        torch.stack([sums[term] for term in loss.weights]).sum().backward()
        if chain:
            del sums  # whose graph holds the last block's output
            early.clear()
            log.may_fuse, before = True, log.flops
            for index in reversed(range(len(chain))):
                chain.backward(index, keep=step.block_passes == 2)
                chain.backward_to_root()
            log.flops += (step.block_passes - 1) * (log.flops - before)


class _Chain(BlockChain):
    @contextmanager
    def _drawing_as(self, state: list[Tensor]) -> Iterator[None]:
        yield

    def _random_state(self) -> list[Tensor]:
        return []


class _Transfers(Transfers):
    """What is parked is left out of the trace."""

    def __init__(self, log: AllocationLog) -> None:
        super().__init__(torch.device("cpu"))
        self._log = log

    def host_buffer(self, like: Tensor) -> Tensor:
        buffer = super().host_buffer(like)
        self._log.allocations[-1].size = 0
        return buffer

    def upload(self, on_host: Sequence[Tensor]) -> Transfer:
        transfer = super().upload(on_host)
        for tensor in transfer.finish():
            self._log.materialise(tensor)
        return transfer


def _example_batch(step: MicroStep) -> Batch:
    ids = torch.zeros(step.rows, step.length, dtype=torch.long)
    batch = Batch(input_ids=ids, targets=ids.clone(), lengths=ids.new_zeros(step.rows))
    if not step.task.is_packed:
        return batch
    sequences = ids.new_zeros(step.rows, MAX_SEQUENCES)
    return replace(batch, positions=ids.clone(), sequences=sequences)


def _extra_model(spec: ModelSpec, step: MicroStep, log: AllocationLog) -> LanguageModel:
    kernels = choose_kernels(step.hardware, step.task.workload(spec, step.dtype))
    model = spec.empty_model(_traceable(kernels)).requires_grad_(False).eval()

    def blank(name: str, shape: torch.Size) -> Tensor:
        return torch.empty(shape, dtype=frozen_dtype(spec, name, step.dtype))

    materialize(model, blank, "cpu", log.ignore)
    return LanguageModel(model)


def _traceable(kernels: Kernels) -> Kernels:
    """On CPU tensors torch's norm is not fused. The lean one keeps what CUDA's kernel does."""
    return replace(kernels, norm="lean") if kernels.norm == "fused" else kernels


def _logging_head(head: Head, log: AllocationLog, *inputs: Any) -> dict[str, Tensor]:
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


def _instrument(
    model: nn.Module, blocks: nn.ModuleList, log: AllocationLog, early: set[Any]
) -> None:
    def release_gradient(parameter: Tensor) -> None:  # the backend's footprint accounts for it
        if parameter not in SUMMED_IN_PLACE:
            parameter.grad = None
        if parameter not in early:
            log.finish_gradient(parameter.numel())

    def at_boundary(stream: Any, is_first: bool, is_last: bool) -> None:
        """Each block is compiled by itself, so what passes between two of them is stored."""

        def on_gradient(gradient: Tensor) -> None:
            log.materialise(gradient)
            log.may_fuse = not is_first

        x = next(leaf for leaf in tree_leaves(stream) if isinstance(leaf, Tensor))
        log.materialise(x)
        log.may_fuse = not is_last
        if x.requires_grad:
            x.register_hook(on_gradient)

    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(release_gradient)
    for block in blocks:
        block.register_forward_pre_hook(
            lambda block, *inputs: at_boundary(inputs, block is blocks[0], False), with_kwargs=True
        )
    blocks[-1].register_forward_hook(lambda _, __, output: at_boundary(output, False, True))


def _moments(log: AllocationLog, compiled: bool) -> tuple[list[Moment], list[Moment]]:
    stored = after_fusing(log.allocations, log.unfused_times) if compiled else log.allocations
    # Each is a time, then changes to the three figures. An operator allocates before it frees.
    changes: list[tuple[float, int, int, int]] = [
        (time, 0, 0, size) for time, size in log.gradients
    ]
    for allocation in stored:
        sizes = (0, allocation.size) if allocation.in_head else (allocation.size, 0)
        changes += [(allocation.born, *sizes, 0), (allocation.died + 0.5, -sizes[0], -sizes[1], 0)]
    now = Moment(0, 0, 0)
    peaks, handovers = [now], [now]
    for _, *change in sorted(changes):
        now = now._replace(latest=change[-1] or now.latest)
        now = Moment(*map(operator.add, now, (*change, 0)))
        if now.finished > peaks[-1].finished:
            peaks.append(now)
            handovers.append(now)
        elif sum(now) > sum(peaks[-1]):
            peaks[-1] = now
    return peaks, handovers


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """This makes a trace the same each time, and quicker."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
