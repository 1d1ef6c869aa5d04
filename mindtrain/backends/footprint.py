"""What a backend holds on each device, apart from activations."""

from dataclasses import dataclass

from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import is_adapter
from mindtrain.model.weights import parameter_shapes


@dataclass(frozen=True)
class Footprint:
    """In bytes. Gradients appear during the first backward pass, unless they are persistent."""

    weights: float
    gradients: float
    optimizer: float
    persistent_gradients: float = 0  # the part of `gradients` that is never freed
    buffers: float = 0  # for communication, while a block runs backward
    late_buffers: float = 0  # at their largest once the activations are gone
    host: float = 0  # offloaded, per rank
    runtime: int = 0  # what the library itself takes, where the device is the host
    sharded: bool = False
    casts_weights: bool = False  # 16-bit weights and residual stream, in place of autocast
    keeps_copies: bool = False  # of the blocks' matrices in 16 bits, counted in `weights`


@dataclass(frozen=True)
class Sizes:
    """In parameters."""

    total: int
    block: int
    root: int
    each: dict[str, int]
    each_trained: dict[str, int]

    @property
    def trained(self) -> int:
        return sum(self.each_trained.values())

    @property
    def largest(self) -> int:
        """Of the trained ones."""
        return max(self.each_trained.values())

    @classmethod
    def of(cls, config: ModelConfig) -> "Sizes":
        each = {name: shape.numel() for name, shape in parameter_shapes(config).items()}
        trained = {n: size for n, size in each.items() if is_adapter(n) or not config.lora_rank}
        total = sum(each.values())
        block = sum(size for name, size in each.items() if name.startswith("blocks.0."))
        return cls(total, block, total - block * config.num_layers, each, trained)
