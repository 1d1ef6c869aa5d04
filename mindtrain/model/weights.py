"""Giving a model's parameters their values, from any source and for any share of them."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.model.layout import Box, Layout
from mindtrain.seeds import derive_seed

# It returns a parameter's fp32 value on the CPU, given its name and its unsharded shape.
WeightSource = Callable[[str, torch.Size], Tensor]


class StoredWeights(ABC):
    """A WeightSource that can read a part of a weight without the rest."""

    @abstractmethod
    def read(self, name: str, shape: torch.Size, box: Box) -> Tensor: ...

    def __call__(self, name: str, shape: torch.Size) -> Tensor:
        return self.read(name, shape, Layout.whole(shape).boxes[0])


def load_share(weights: WeightSource, name: str, layout: Layout, local: Tensor) -> None:
    """Fills this rank's share of a parameter."""
    if isinstance(weights, StoredWeights):
        layout.fill(local, functools.partial(weights.read, name, layout.shape))
    elif layout.boxes:
        whole = weights(name, layout.shape)
        layout.fill(local, lambda box: whole[box.slices])


def weight_generator(seed: int, name: str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, "weight", name))


def materialize(
    model: nn.Module,
    weights: WeightSource,
    device: torch.device | str | None,
    shard: Callable[[nn.Parameter], Any] = lambda parameter: None,
) -> None:
    """Replaces each parameter by one with values, one at a time. Tied weights stay tied."""
    names_of: dict[nn.Parameter, list[str]] = {}
    for name, old in model.named_parameters(remove_duplicate=False):
        names_of.setdefault(old, []).append(name)
    for old, names in names_of.items():
        new = nn.Parameter(weights(names[0], old.shape).to(device=device), old.requires_grad)
        for name in names:
            set_tensor(model, name, new)
        shard(new)


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
