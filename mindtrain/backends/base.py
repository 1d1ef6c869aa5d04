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
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.loss_scale import LossScale
from mindtrain.backends.parking import Parking
from mindtrain.backends.transfers import Transfers
from mindtrain.backends.world import World
from mindtrain.checkpoint.tensors import SavedState, weight_key
from mindtrain.errors import ConfigError, require_extra
from mindtrain.kernels.choice import FP8_TILE, Kernels, Workload, choose_kernels
from mindtrain.model.layout import Piece, assemble
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource, set_tensor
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
            has_muon=self.job.optimizer.gathers_matrices,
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

    @property
    def has_whole_weights(self) -> bool:
        """Whether `self.model` holds them on the device between steps, for a sampler to use."""
        return False

    def whole_weights(self) -> Callable[[str, torch.dtype], Tensor]:
        """Returns a function that gives a weight on the device, by its name and in this dtype.

        It is collective, and what it gives is good only until the next step.
        """
        device, own = self.world.device, defaultdict(list)
        if self.has_whole_weights:
            return lambda name, dtype: self.model.get_parameter(name).detach().to(dtype)
        for key, piece in self.export_state():
            if not key.startswith(weight_key("")):  # The weights come first.
                break
            own[key].append(piece)

        def gather(name: str, dtype: torch.dtype) -> Tensor:
            whole = torch.zeros(self.job.model.parameters[name].shape, dtype=dtype, device=device)
            for piece in own[weight_key(name)]:
                whole[piece.box.slices].copy_(piece.values.detach())
            if self.world.size > 1:  # One rank has each element, so the sum is exact.
                torch.distributed.all_reduce(whole)
            return whole

        return gather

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
