"""What a backend holds on each device, apart from activations."""

from dataclasses import dataclass
from functools import cache

from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import empty_model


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
    sharded: bool = False
    casts_weights: bool = False  # 16-bit weights and residual stream, in place of autocast
    keeps_copies: bool = False  # of the blocks' matrices in 16 bits, counted in `weights`


@dataclass(frozen=True)
class Sizes:
    """In parameters."""

    total: int
    block: int
    root: int
    largest: int
    each: dict[str, int]

    @classmethod
    @cache
    def of(cls, config: ModelConfig) -> "Sizes":
        model = empty_model(config)
        each = {name: parameter.numel() for name, parameter in model.named_parameters()}
        block = sum(parameter.numel() for parameter in model.blocks[0].parameters())
        total = sum(each.values())
        return cls(total, block, total - block * config.num_layers, max(each.values()), each)
