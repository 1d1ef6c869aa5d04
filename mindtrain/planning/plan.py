"""The peak memory of one device: a traced micro-step on top of its backend's footprint."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mindtrain.backends.base import Backend, Job
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.footprint import Footprint, Held, Progress
from mindtrain.backends.registry import make_backend
from mindtrain.backends.world import World
from mindtrain.errors import ConfigError
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.base import RowForm
from mindtrain.optim.base import OptimizerSpec
from mindtrain.planning.allocations import MIB, cublas_workspace
from mindtrain.planning.sampling import USUAL_ROLLOUT_BATCH, sampling_items
from mindtrain.planning.trace import MicroStep, Moment, Task, Trace, TraceError, trace

# What a process holds beside its tensors. All are round estimates.
_RUNTIME = {"cuda": 600 * MIB, "cpu": 450 * MIB, "mps": 450 * MIB}
_NCCL, _CPU_COMPILER = 500 * MIB, 250 * MIB
_FRAGMENTATION = 0.05
_CPU_ROLLOUT_FRAGMENTATION = 0.15  # The shapes change with each step, and leave holes in the heap.
# CUDA's allocator maps 20 MiB at a time. Recomputing a block frees tensors between those that
# are kept, and leaves holes that later ones do not fit.
_CUDA_PAGES, _CUDA_RECOMPUTING_HOLES = 60 * MIB, 0.14


@dataclass(frozen=True)
class StateCopy:
    """A rank's copy of its share of the state in host memory, for saving in the background."""

    size: int = 0  # 0 if training waits for each save
    from_start: bool = False  # a save by steps will come. Else it is made at a save by time.
    why_not: str = ""


@dataclass(frozen=True)
class Plan:
    model: ModelSpec
    optimizer: OptimizerSpec
    settings: BackendConfig
    world: World  # it stands for the real one, and runs no collective
    length: int
    global_batch: int
    micro_batch: int
    task: Task = Task()  # noqa: RUF009
    state_copy: StateCopy = StateCopy()
    rollout_batch: int | None = None  # a limit on the samples that a rank writes at a time

    def with_settings(self, **changes: Any) -> "Plan":
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def with_mode(self, mode: str, layers: int | None = None) -> "Plan":
        return self.with_settings(
            grad_checkpointing=mode, recompute_layers=layers, recompute_segments=None
        )

    def with_micro_batch(self, rows: int) -> "Plan":
        return dataclasses.replace(self, micro_batch=rows)

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.global_batch / self.settings.row_groups(self.world.size))

    @property
    def accumulation(self) -> int:
        return math.ceil(self.rows_per_rank / self.micro_batch)

    @property
    def job(self) -> Job:
        rows, accumulation = self.micro_batch, self.accumulation
        if rollouts := self.task.rollouts:  # Its rows are prompts, and a backend's are samples.
            rows = rollouts.samples_at_a_time(rows, self._data_size)
            update = min(self.samples, rollouts.minibatch_size or self.samples)
            accumulation = math.ceil(update / self._data_size / rows)
        return Job(self.model, self.optimizer, rows, self.length, accumulation, self.task.is_packed)

    @property
    def _data_size(self) -> int:
        return self.settings.row_groups(self.world.size)

    @property
    def samples(self) -> int:
        """Of a step of reinforcement learning."""
        return self.global_batch * ((self.task.rollouts and self.task.rollouts.group_size) or 0)

    @property
    def sampled_at_a_time(self) -> int:
        own = math.ceil(self.samples / self.world.size)
        return min(own, self.rollout_batch or USUAL_ROLLOUT_BATCH)

    @property
    def row_form(self) -> RowForm:
        settings = self.settings
        if settings.compile or settings.cuda_graphs or settings.mesh or settings.precision == "fp8":
            return "fixed"
        return "trimmed" if self.model.auxiliary_losses else "shared"  # Those are by sequence.

    @cached_property
    def backend(self) -> Backend:
        return make_backend(self.settings, self.world, self.job)

    @property
    def is_possible(self) -> bool:
        with suppress(ConfigError):
            self.backend.validate()
            return True
        return False

    @cached_property
    def is_traceable(self) -> bool:
        with suppress(TraceError):
            return bool(self.traced)
        return False

    @cached_property
    def footprint(self) -> Footprint:
        held, settings = self.backend.footprint(), self.settings
        if not settings.offload_activations:
            return held
        dtype = self.backend.dtype if held.casts_weights else self.backend.stream_dtype
        count = self.model.num_blocks * (self.job.accumulation if settings.step_in_backward else 1)
        parked = count * self.job.input_bytes(dtype) / settings.row_ranks
        return dataclasses.replace(held, host=held.host + parked)

    @property
    def is_lean(self) -> bool:
        """Whether a switch is on whose only purpose is to save memory."""
        config = self.backend.config
        return self.model.storage != "fp32" or config.is_blockwise or config.offload_activations

    @property
    def traced(self) -> Trace:
        step = MicroStep(
            model=self.backend.local_model,
            rows=self.micro_batch,
            length=self.length,
            dtype=self.backend.dtype,
            casts_weights=self.footprint.casts_weights,
            keeps_copies=self.footprint.keeps_copies,
            sums_in_place=self.footprint.sums_in_place,
            recomputation=self.backend.recomputation,
            compiled=self.settings.compile,
            hardware=self.world.hardware,
            kernels=self.backend.kernels,
            task=self.task,
            deterministic=self.settings.deterministic,
            block_passes=self.backend.block_passes,
            offloads_activations=self.settings.offload_activations,
        )
        if self.task.rollouts:
            step = dataclasses.replace(step, row_form=self.row_form, data_size=self._data_size)
        return trace(step)

    @cached_property
    def items(self) -> dict[str, int]:
        """The tensors that are alive at the peak."""
        return max(self.phases.values(), key=_total)

    @cached_property
    def phases(self) -> dict[str, dict[str, int]]:
        """Those at the peak of training, and of any sampling."""
        training = max(*self._during(), self._after_backward, key=_total)
        return {"training": training} | ({"sampling": self._sampling} if self.samples else {})

    @property
    def _sampling(self) -> dict[str, int]:
        if not self.samples:
            return {}
        held, backend = self.footprint, self.backend
        between = self._items_at(Moment(0, 0, 0), Held(held.persistent_gradients, held.buffers))
        place = self.world.device, backend.dtype, backend.has_whole_weights
        sizes = self.sampled_at_a_time, self.length, self.task.reward_models
        return between | sampling_items(self.model, *place, *sizes)

    def _during(self) -> Iterator[dict[str, int]]:
        held, traced, earlier = self.footprint, self.traced, 0
        for start, peak in zip(traced.handovers, traced.moments, strict=True):
            if held.during:
                for moment, is_handover in ((start, True), (peak, False)):
                    at = Progress(moment.finished, moment.latest, earlier, is_handover)
                    gradients, buffers = held.during(at)
                    yield self._items_at(moment, Held(gradients, buffers + held.buffers))
            else:
                share = (
                    1.0
                    if self.job.accumulation > 1
                    else peak.finished / traced.moments[-1].finished
                )
                gradients = held.persistent_gradients * (1 - share) + held.gradients * share
                yield self._items_at(peak, Held(gradients, held.buffers))
            earlier = peak.latest

    @property
    def _after_backward(self) -> dict[str, int]:
        held = self.footprint
        return self._items_at(Moment(0, 0, 0), Held(held.gradients, held.late_buffers))

    def _items_at(self, moment: Moment, now: Held) -> dict[str, int]:
        held = self.footprint
        items = {
            "weights": held.weights,
            "gradients": now.gradients,
            "optimizer": held.optimizer,
            "activations": moment.activations + held.activations,
            "loss_head": moment.loss_head,
            "buffers": now.buffers,
            "workspaces": cublas_workspace(self.world.hardware),
            "offloaded": held.host if self.world.device.type == "cpu" else 0,
        }
        for name, spec in self.task.extra_models:
            plain = self.backend.dtype.itemsize * spec.count_parameters()
            items[name] = plain if spec.storage == "fp32" else spec.count_bytes()
        if rewards := self.task.reward_models:
            items["reward_model"] = self.backend.dtype.itemsize * sum(r.parameters for r in rewards)
        if self.samples:
            items |= {"sampler": 0, "kv_cache": 0}
        return {name: round(size) for name, size in items.items()}

    @property
    def tensor_bytes(self) -> int:
        return sum(self.items.values())

    @property
    def runtime_bytes(self) -> int:
        kind = self.world.device.type
        if kind == "cuda":
            return _RUNTIME[kind] + _NCCL * ((self.world.size > 1) + len(self.settings.mesh))
        return _RUNTIME[kind] + _CPU_COMPILER * self.settings.compile + self.footprint.runtime

    @property
    def peak_bytes(self) -> int:
        recomputes = self.backend.config.grad_checkpointing != "none"
        traced = max(moment.activations + moment.loss_head for moment in self.traced.moments)
        holes = round(_CUDA_RECOMPUTING_HOLES * traced) * recomputes * self.world.hardware.is_cuda
        return (
            self._with_allowance(self.tensor_bytes) + holes + self._stream_pools + self.copy_in_peak
        )

    @property
    def _stream_pools(self) -> int:
        """CUDA's allocator keeps what a stream has freed for that stream alone."""
        held = self.footprint
        idle = held.side_streams + held.gradients - self.items["gradients"]
        return round(idle) if held.side_streams else 0

    @property
    def copy_in_peak(self) -> int:
        is_held = self.state_copy.from_start and not self.world.hardware.is_cuda
        return self.state_copy.size if is_held else 0

    @property
    def host_bytes(self) -> int:
        return round(self.footprint.host) + self.state_copy.size

    @property
    def floor_bytes(self) -> int:
        """What no micro-batch or recomputation can go below. It needs no trace."""
        return self._with_allowance(max(map(_total, (self._after_backward, self._sampling))))

    def _with_allowance(self, tensors: int) -> int:
        pages = _CUDA_PAGES if self.world.hardware.is_cuda else 0
        share = _FRAGMENTATION
        if self.world.device.type == "cpu":
            share = _CPU_ROLLOUT_FRAGMENTATION if self.task.rollouts else share
            # A lean run gives each large tensor's pages back as soon as it is freed.
            share = 0 if self.is_lean else share
        return round(tensors * (1 + share)) + pages + self.runtime_bytes

    def fits(self, budget: int) -> bool:
        # Tracing a huge batch is slow, so a lower bound comes first: each block keeps so many
        # 16-bit copies of the residual stream.
        copies = {"none": 8, "segments": 0}.get(self.backend.config.grad_checkpointing, 1)
        copies = 0 if self.settings.offload_activations else copies
        stream = 2 * self.micro_batch * self.length * self.model.embedding_shape[-1]
        least = copies * stream * self.model.num_blocks // self.settings.row_ranks
        return max(self.floor_bytes, least) <= budget and self.peak_bytes <= budget


def _total(items: dict[str, int]) -> int:
    return sum(items.values())
