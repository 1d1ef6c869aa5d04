"""Which of a foreign format's tensors make up each of ours, for both directions."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt_spec import parameter_shapes
from mindtrain.model.weights import WeightSource


class Part(NamedTuple):
    """One foreign tensor. A parameter of ours is the rows of its parts, end to end."""

    name: str
    shape: tuple[int, ...]  # This is the shape in our orientation.
    transposed: bool = False
    scale: float = 1.0  # Ours is theirs times this, plus the offset.
    offset: float = 0.0

    def to_ours(self, tensor: Tensor) -> Tensor:
        if (self.scale, self.offset) != (1, 0):
            tensor = tensor.float() * self.scale + self.offset
        return tensor.T if self.transposed else tensor

    def to_theirs(self, tensor: Tensor) -> Tensor:
        if (self.scale, self.offset) != (1, 0):
            tensor = (tensor - self.offset) / self.scale
        return tensor.T if self.transposed else tensor


Layout = dict[str, list[Part]]
NamedTensors = Iterator[tuple[str, Tensor]]
_BLOCK = re.compile(r"blocks\.(\d+)\.(.*?)(\.weight|\.bias|)$")


def make_layout(
    config: ModelConfig, root: dict[str, str], prefix: str, block: dict[str, list[str]]
) -> Layout:
    """`block` maps our modules' names, without .weight or .bias, to theirs after `prefix`."""
    keys = config.kv_heads * config.head_width
    layout = {}
    for name, shape in parameter_shapes(config).items():
        if not (match := _BLOCK.match(name)):
            layout[name] = [Part(root[name], tuple(shape))]
            continue
        layer, module, kind = match.groups()
        names = [f"{prefix}{layer}.{theirs}{kind or '.weight'}" for theirs in block[module]]
        rows, rest = (shape[0], ()) if len(shape) == 1 else (shape[:-1].numel(), shape[-1:])
        is_qkv = module == "attention.qkv" and len(names) == 3
        sizes = [rows - 2 * keys, keys, keys] if is_qkv else [rows // len(names)] * len(names)
        layout[name] = [Part(n, (size, *rest)) for n, size in zip(names, sizes, strict=True)]
    return layout


def join_parts(parts: list[Part], read: Callable[[str], Tensor], shape: torch.Size) -> Tensor:
    pieces = [part.to_ours(read(part.name)) for part in parts]
    return torch.cat(pieces).float().contiguous().view(shape)


def split_into_parts(layout: Layout, config: ModelConfig, weights: WeightSource) -> NamedTensors:
    for name, shape in parameter_shapes(config).items():
        for part, piece in pieces_of(weights(name, shape), layout[name]):
            yield part.name, part.to_theirs(piece).clone().contiguous()


def pieces_of(whole: Tensor, parts: list[Part]) -> Iterator[tuple[Part, Tensor]]:
    pieces = whole.view(-1, *parts[0].shape[1:]).split([part.shape[0] for part in parts])
    return zip(parts, pieces, strict=True)
