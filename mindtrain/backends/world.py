"""The processes that train together."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """One process, alone."""

    device: torch.device
    rank: int = 0
    size: int = 1

    def sum(self, values: Tensor) -> Tensor:
        """Of a host tensor, across ranks. It never waits for the device."""
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Also the barrier."""
        return [value]
