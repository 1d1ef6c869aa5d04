"""What the trainer and the planner need from a backend.

From `setup` on, all calls are collective: every rank must make them, in the same order.
"""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mindtrain.backends.config import SHARDING_SWITCHES, BackendConfig
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.loss_scale import LossScale
from mindtrain.backends.parking import Parking
from mindtrain.backends.transfers import Transfers
from mindtrain.backends.world import World
from mindtrain.checkpoint.tensors import SavedState
from mindtrain.errors import ConfigError, require_extra
from mindtrain.kernels.choice import FP8_TILE, Kernels, Workload, choose_kernels
from mindtrain.model.layout import Piece, assemble
from mindtrain.model.spec import ModelSpec, WeightSource, set_tensor
from mindtrain.objectives.language_model import Forward
from mindtrain.optim.base import OptimizerSpec, seed_rounding
from mindtrain.transforms.compiling import Compiler
from mindtrain.transforms.recompute import Checkpointer, Recomputation, apply_recomputation
from mindtrain.transforms.storage import as_stored, upcast_when_used
from mindtrain.transforms.tiling import tile_mlps


@dataclass(frozen=True)
class Job:
    """What to train. The backend builds it itself, so that it can shard before it allocates."""

    model: ModelSpec
    optimizer: OptimizerSpec
    micro_batch: int
    length: int
    accumulation: int
    is_packed: bool = False

    def input_bytes(self, dtype: torch.dtype) -> int:
        """Of one block, for one micro-batch."""
        return self.micro_batch * self.length * self.model.embedding_shape[-1] * dtype.itemsize


class Update(NamedTuple):
    """These are tensors, so the caller chooses when to read them and wait for the device."""

    grad_norm: Tensor  # global, before clipping
    applied: Tensor  # false when the gradient was not finite, and nothing was changed


class Progress(NamedTuple):
    """How far a backward pass has come, in parameters whose gradient is complete."""

    finished: int
    latest: int  # those of them in the last tensor
    earlier: int  # and in the one before
    is_handover: bool  # the instant when the backend is given `latest`, and not the time after it


class Held(NamedTuple):
    gradients: float
    buffers: float


@dataclass(frozen=True)
class Footprint:
    """The bytes that a backend holds on each device, apart from activations."""

    weights: float
    gradients: float  # they appear during the first backward pass
    optimizer: float
    persistent_gradients: float = 0  # the part of `gradients` that is never freed
    during: Callable[[Progress], Held] | None = None  # if they do more than appear one by one
    buffers: float = 0  # for communication, throughout the forward and backward pass
    late_buffers: float = 0  # at their largest once the activations are gone
    activations: float = 0  # of the micro-batches that wait beside the one at work
    side_streams: float = 0  # buffers made on other CUDA streams, which then make the gradients too
    host: float = 0  # offloaded, per rank
    runtime: int = 0  # what the library itself takes, where the device is the host
    sharded: bool = False
    casts_weights: bool = False  # 16-bit weights and residual stream, in place of autocast
    keeps_copies: bool = False  # of the blocks' matrices in 16 bits, counted in `weights`


class Place(NamedTuple):
    """Counts of parameters around the block that runs backward. Zero where there is none."""

    weights: int
    finished: int
    next_weights: int
    previous_gradients: int
    behind: int  # the gradients of all the blocks that are done


class Sizes:
    """Counts of parameters. The root holds those that are in no block."""

    def __init__(self, spec: ModelSpec, width: int = 1) -> None:
        """Quantized codes count as the parameters of `width` bytes that would take their room."""
        sizes = [
            (info, info.shape.numel() // (1 if info.dtype.is_floating_point else width))
            for info in spec.parameters.values()
        ]
        trained = [(info, size) for info, size in sizes if info.is_trained]
        self.each, self.each_trained = ([size for _, size in some] for some in (sizes, trained))
        self.total, self.trained = sum(self.each), sum(self.each_trained)
        self.largest = max(self.each_trained)
        self.each_in_root = [size for info, size in sizes if info.block is None]
        self.root = sum(self.each_in_root)
        self.trained_root = sum(n for info, n in trained if info.block is None)
        self.blocks, self.trained_blocks = (
            [sum(size for info, size in some if info.block == i) for i in range(spec.num_blocks)]
            for some in (sizes, trained)
        )
        self.block = max(self.blocks)
        # The root's gradients come before the blocks', but for those of the embeddings.
        tables = [n for info, n in trained if info.block is None and info.role == "embedding"]
        head = [n for info, n in trained if info.block is None and info.role != "embedding"]
        inner = [n for info, n in reversed(trained) if info.block is not None]
        self.head, self.largest_in_block = sum(head), max(inner, default=0)
        self.in_backward_order = [*sorted(head, reverse=True), *inner, *sorted(tables)]

    def place(self, finished: int) -> Place:
        """Where a backward pass is, once so many parameters have their gradient."""
        if finished < self.head:
            return Place(0, 0, self.blocks[-1], 0, 0)
        behind = previous = 0
        for index in reversed(range(len(self.blocks))):
            inside = finished - self.head - behind
            if inside < self.trained_blocks[index]:
                ahead = self.blocks[index - 1] if index else 0
                return Place(self.blocks[index], inside, ahead, previous, behind)
            previous = self.trained_blocks[index]
            behind += previous
        return Place(0, finished - self.head - behind, 0, previous, behind)

    def finished_above(self, size: int, finished: int) -> int:
        """How many of those parameters are in tensors above that size."""
        order = self.in_backward_order
        ends = zip(order, itertools.accumulate(order), strict=True)
        return sum(count for count, end in ends if count > size and end <= finished)


class Backend(ABC):
    optimizer: torch.optim.Optimizer  # from `setup` on

    def __init__(self, config: BackendConfig, world: World, job: Job) -> None:
        """This is cheap and needs no other rank, since the planner makes many backends."""
        self.config, self.job = config, job
        self.world = replace(world, row_ranks=config.row_ranks)
        self.dtype = DTYPES[config.precision]
        self.compiler = Compiler(reads_sizes=config.expert_parallel > 1)
        self.can_redo_step = False

    def validate(self) -> None:
        """Refuses what this backend cannot do, with the reason and the nearest thing that works."""
        spec, mode = self.job.model, self.config.grad_checkpointing
        if not (spec.num_blocks and spec.count_parameters(trained_only=True)):
            raise ConfigError(f"{spec.name} needs at least one block and one trainable parameter.")
        if mode not in spec.recomputation_modes:
            raise ConfigError(f"{spec.name} has no --grad-checkpointing {mode}. Use block.")
        if (self.config.recompute_layers or 0) > spec.num_blocks:
            raise ConfigError(
                f"--recompute-layers {self.config.recompute_layers} is more than the model's "
                f"{spec.num_blocks} layers. Leave it out for all of them."
            )
        if self.config.precision == "fp8":
            validate_fp8(spec)
        if spec.is_quantized and self.config.name == "deepspeed":
            raise ConfigError("DeepSpeed cannot hold quantized weights. Use --backend fsdp or ddp.")
        self.job.optimizer.validate(spec)

    def _validate_distributed(self, *switches: str, cuts_matrices: bool = False) -> None:
        """The checks that all backends but `single` share. `switches` are those that it has."""
        name, optimizer = self.config.name, self.job.optimizer
        self._refuse_sharding_switches(but=switches)
        if self.config.step_in_backward and "step_in_backward" not in switches:
            raise ConfigError(
                f"--backend {name} shards the gradients itself, and has no --step-in-backward. "
                "Leave it out, or use --backend ddp."
            )
        if self.config.cuda_graphs:
            raise ConfigError("--cuda-graphs needs --backend single, on one device. Leave it out.")
        if self.world.device.type == "mps":
            raise ConfigError(f"--backend {name} cannot use MPS. Use --backend single.")
        if optimizer.needs_whole_matrices and cuts_matrices:
            raise ConfigError(
                f"The optimizer {optimizer.name} needs whole matrices, and --backend {name} cuts "
                "them up. Use --backend ddp or fairscale, or a built-in optimizer."
            )

    def _refuse_sharding_switches(self, but: tuple[str, ...] = ()) -> None:
        for name, cure in SHARDING_SWITCHES.items():
            if name not in but and getattr(self.config, name) != getattr(BackendConfig, name):
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"--backend {self.config.name} has no {flag}. Use {cure}.")

    @property
    def local_model(self) -> ModelSpec:
        """The model as this rank runs it, which on a mesh is a part of the job's."""
        return self.job.model

    @property
    def workload(self) -> Workload:
        config = self.config
        return replace(
            self.job.model.workload(self.dtype),
            is_packed=self.job.is_packed,
            has_8bit_state=self.job.optimizer.has_8bit_state,
            rounds_weights=self.job.optimizer.rounds,
            updates_on_host=self.updates_on_host,
            fp8=config.precision == "fp8",
            tf32=config.tf32,
            compiled=config.compile,
            cuda_graphs=config.cuda_graphs,
            deterministic=config.deterministic,
        )

    @property
    def updates_on_host(self) -> bool:
        return self.config.offload != "none"

    @property
    def block_passes(self) -> int:
        """How often a step runs a `BlockChain` backward. It is 0 where autograd runs it all."""
        return 0

    @property
    def stream_dtype(self) -> torch.dtype:
        """Of what passes between the blocks, unless the backend `casts_weights`."""
        return self.kernels.stream_dtype or torch.float32

    @cached_property
    def kernels(self) -> Kernels:
        return choose_kernels(self.world.hardware, self.workload)

    @property
    def recomputation(self) -> Recomputation:
        config = self.config
        if self.block_passes:  # The chain recomputes.
            return Recomputation()
        return Recomputation(
            config.grad_checkpointing, config.recompute_layers, config.recompute_segments
        )

    @abstractmethod
    def native_options(self) -> dict[str, Any]:
        """Returns the library's own settings that the switches become."""

    @abstractmethod
    def footprint(self) -> Footprint: ...

    def setup(self, weights: WeightSource) -> None:
        """Builds the model and the optimizer, in the order recompute, compile, shard."""
        job, device = self.job, self.world.device
        self.model: Any = self.local_model.empty_model(self.kernels)
        self.blocks = job.model.blocks_of(self.model)
        if not self.footprint().casts_weights:
            upcast_when_used(self.model, job.model, self.dtype)
        if self.config.offload_activations:
            tile_mlps(self.model)
        apply_recomputation(self.model, self.local_model, self.recomputation, self._checkpointer())
        if self.config.compile:
            self.compiler.compile_model(self.model, self.blocks, self.config.cuda_graphs)
        if self.config.offload_activations and not self.block_passes:
            Parking(Transfers(device)).park_inputs_of(self.blocks)
        if (
            job.model.needs_autocast
            and self.dtype != torch.float32
            and self.footprint().casts_weights
        ):
            self._autocast_inside_model()
        tokens = job.micro_batch * job.length * job.accumulation
        self._loss_scale = LossScale(device, tokens) if self.config.precision == "fp16" else None
        # The libraries wipe buffers or cast them to 16 bits, so they are put back afterwards.
        buffers = dict(self.model.named_buffers(remove_duplicate=False))
        for name, buffer in buffers.items():
            set_tensor(self.model, name, buffer.to(device, copy=True))
        self._allocate(as_stored(weights, job.model))
        for name, buffer in buffers.items():
            set_tensor(self.model, name, buffer.to(device))

    def _autocast_inside_model(self) -> None:
        """It goes inside, because DeepSpeed's engine turns off an autocast around it."""
        kind, dtype = self.world.device.type, self.dtype
        self.model.forward = torch.autocast(kind, dtype, cache_enabled=False)(self.model.forward)
        for module in self.model.modules() if kind == "cpu" else ():
            if isinstance(module, torch.nn.LayerNorm):  # which a CPU's autocast leaves mismatched
                module.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))

    def _checkpointer(self) -> Checkpointer | None:
        """Returns the library's activation checkpointing, or None for torch's."""
        return None

    @abstractmethod
    def _allocate(self, weights: WeightSource) -> None:
        """Gives `self.model` its weights, shards it, and makes the optimizer."""

    def begin_step(self, seed: int) -> None:
        """Takes the seed of the step's stochastic rounding, which all ranks share."""
        seed_rounding(self.optimizer, seed)

    @abstractmethod
    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        """Runs one micro-batch forward and backward. Gradients add up over calls and ranks."""

    def discard_gradients(self) -> None:
        """Cleans up after a step that has failed. A backend that `can_redo_step` implements it."""
        raise NotImplementedError

    @abstractmethod
    def step(self, lr: float) -> Update:
        """Clips the gradients, updates the weights, and clears the gradients."""

    @abstractmethod
    def inference(self) -> AbstractContextManager[Forward]:
        """Yields the model without gradients or dropout."""

    @abstractmethod
    def export_state(self) -> Iterator[tuple[str, Piece]]:
        """Yields this rank's share of the state, under the keys of `checkpoint.tensors`.

        Over all ranks each element comes once, and a key may come with several pieces. They may be
        views on the device, of any dtype, and are good only until the next step.
        """

    def gather_state(self, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        """Yields whole tensors on the CPU, one at a time, to compare runs by."""
        own = defaultdict(list)
        for key, piece in self.export_state():
            if key.startswith(prefix):
                own[key].append(piece)
        for key in sorted(set().union(*self.world.gather(set(own)))):
            copies = [p._replace(values=p.values.to("cpu", copy=True)) for p in own.pop(key, ())]
            yield key, assemble(itertools.chain(*self.world.gather(copies)))

    @abstractmethod
    def import_state(self, state: SavedState) -> None:
        """Restores all but the weights, which `setup` was given. It reads only its own share."""

    def close(self) -> None:  # noqa: B027
        """Lets the model's memory be freed, once the run is over."""

    def _eagerly(self) -> AbstractContextManager[Any]:
        """For rare passes, where a second graph would cost more to compile than it saves."""
        return torch.compiler.set_stance("force_eager") if self.config.compile else nullcontext()


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[Forward]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield model
    finally:
        model.train(was_training)


def validate_fp8(spec: ModelSpec) -> None:
    if spec.fp8_sizes is None:
        raise ConfigError(f"fp8 is only for the built-in GPT, not {spec.name}. Use bf16.")
    require_extra("torchao", "--precision fp8", extra="fp8")
    for name, size in spec.fp8_sizes.items():
        if size % FP8_TILE:
            raise ConfigError(
                f"fp8 needs sizes that are multiples of {FP8_TILE}, and this model's {name} "
                f"is {size}. Change it, or use --precision bf16."
            )
