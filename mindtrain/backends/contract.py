"""What the loop needs from a backend. Every member is collective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from mindtrain.backends.config import SHARDING_SWITCHES, BackendConfig
from mindtrain.backends.devices import DTYPES
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.loss_scale import LossScale
from mindtrain.backends.world import World
from mindtrain.errors import ConfigError, require_extra
from mindtrain.kernels.choice import FP8_TILE, Kernels, Workload, choose_kernels
from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import WeightSource
from mindtrain.model.workload import model_workload
from mindtrain.objectives.contract import Forward
from mindtrain.optim.config import OptimConfig
from mindtrain.transforms.compiling import Compiler


@dataclass(frozen=True)
class Blueprint:
    """What to build. The backend builds it, so that it can shard before it allocates."""

    model: ModelConfig
    weights: WeightSource
    optim: OptimConfig
    micro_batch: int
    length: int
    accumulation: int
    is_packed: bool = False


class StepResult(NamedTuple):
    """Tensors, so that reading them, and so waiting for the device, is the caller's choice."""

    grad_norm: Tensor  # global, before clipping
    applied: Tensor  # false when the gradient was not finite, and nothing was changed


class Backend(ABC):
    def __init__(self, config: BackendConfig, world: World) -> None:
        self.config = config
        self.world = world
        self.compiler = Compiler()
        if config.cuda_graphs and config.name != "single":
            raise ConfigError("--cuda-graphs needs --backend single, on one device. Leave it out.")
        self.check()

    @abstractmethod
    def check(self) -> None:
        """Refuses what cannot be right, with the reason and the nearest thing that works."""

    def workload(self, blueprint: Blueprint) -> Workload:
        config = self.config
        return replace(
            model_workload(blueprint.model, DTYPES[config.precision]),
            is_packed=blueprint.is_packed,
            has_8bit_state=blueprint.optim.name == "adamw8bit",
            fp8=config.precision == "fp8",
            tf32=config.tf32,
            compiled=config.compile,
            cuda_graphs=config.cuda_graphs,
            deterministic=config.deterministic,
        )

    def kernels(self, blueprint: Blueprint) -> Kernels:
        return choose_kernels(self.world.hardware, self.workload(blueprint))

    def _make_loss_scale(self, blueprint: Blueprint) -> LossScale | None:
        tokens = blueprint.micro_batch * blueprint.length * blueprint.accumulation
        return LossScale(self.world.device, tokens) if self.config.precision == "fp16" else None

    def _refuse_unfit_for_fp8(self, blueprint: Blueprint) -> None:
        if self.config.precision != "fp8":
            return
        require_extra("torchao", "--precision fp8", extra="fp8")
        model = blueprint.model
        sizes = {
            "hidden size": model.hidden_size,
            "feed-forward size": model.ffn_width,
            "queries' size": model.num_heads * model.head_width,
            "keys' and values' size": 2 * model.kv_heads * model.head_width,
        }
        for name, size in sizes.items():
            if size % FP8_TILE:
                raise ConfigError(
                    f"fp8 needs sizes that are multiples of {FP8_TILE}, and this model's {name} "
                    f"is {size}. Change it, or use --precision bf16."
                )

    def _refuse_sharding_switches(self, but: tuple[str, ...] = ()) -> None:
        for name, cure in SHARDING_SWITCHES.items():
            if name not in but and getattr(self.config, name) != getattr(BackendConfig, name):
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"--backend {self.config.name} has no {flag}. Use {cure}.")

    def _refuse_8bit_state(self, blueprint: Blueprint) -> None:
        if blueprint.optim.name == "adamw8bit":
            raise ConfigError(
                f"--backend {self.config.name} shards or offloads fp32 optimizer state, and cannot "
                "take adamw8bit's. Use --optimizer adamw, or adamw8bit on one device or with ddp."
            )

    def _refuse_muon(self, blueprint: Blueprint) -> None:
        if blueprint.optim.name == "muon":
            raise ConfigError(
                f"Muon needs whole matrices, and --backend {self.config.name} cuts them up. Use "
                "--backend ddp or fairscale, or --optimizer adamw."
            )

    def _refuse_mps(self) -> None:
        if self.world.device.type == "mps":
            raise ConfigError(f"--backend {self.config.name} cannot use MPS. Use --backend single.")

    @abstractmethod
    def native_options(self, blueprint: Blueprint) -> dict[str, Any]:
        """The library's own settings that the switches become. Refuses as `check` does."""

    @abstractmethod
    def footprint(self, blueprint: Blueprint) -> Footprint:
        """For the planner. Like `native_options`, it needs no `setup` and no other rank."""

    @abstractmethod
    def setup(self, blueprint: Blueprint) -> None:
        """Builds model and optimizer, in the order recompute, compile, shard."""

    @abstractmethod
    def accumulate(self, loss_fn: Callable[[Forward], Tensor], last: bool) -> None:
        """Forward and backward of one micro-batch. Gradients add up over calls and ranks."""

    def abandon_step(self) -> bool:
        """After a failed `accumulate`: whether the gradients are cleared, for another try."""
        return False

    @abstractmethod
    def step(self, lr: float) -> StepResult:
        """Clips, updates and clears."""

    @abstractmethod
    def inference(self) -> AbstractContextManager[Forward]:
        """The model without gradients or dropout."""

    @abstractmethod
    def export_state(self) -> Iterator[tuple[str, Tensor]]:
        """Whole fp32 tensors on the CPU, one at a time, under the keys of `checkpoint.keys`.

        Every rank must exhaust it; only the first is sure to be given them.
        """

    @abstractmethod
    def import_state(self, state: Mapping[str, Tensor]) -> None:
        """Restores all but the weights, which `setup` took from the blueprint."""
