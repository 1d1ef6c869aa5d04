"""Stochastic rounding to bf16, which keeps on average what is too small for its 8 bits.

The noise is a hash of a key and of an element's position. No generator has a state to save, and
ranks that divide a tensor in different ways round it alike.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# Two odd multipliers with well-mixed bits, as signed 32-bit numbers.
MULTIPLIERS = 0x9E3779B1 - 2**32, 0x85EBCA6B - 2**32


class Noise(NamedTuple):
    key: int  # only its low 32 bits count
    positions: int | Tensor = 0  # of each element, or of the first if the others follow it

    @property
    def offset(self) -> int:
        """What is added to an element's index, or to its position, as a signed 32-bit number."""
        first = self.positions if isinstance(self.positions, int) else 0
        return (self.key + first + 2**31) % 2**32 - 2**31

    def draw(self, like: Tensor) -> Tensor:
        """Returns a number below 2 ** 16 for each element, as int32."""
        if isinstance(self.positions, int):
            x = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
        else:
            x = self.positions.clone()
        x.add_(self.offset).mul_(MULTIPLIERS[0])
        x.bitwise_xor_(x >> 16).mul_(MULTIPLIERS[1])
        return x.bitwise_right_shift_(16).bitwise_and_(0xFFFF).view(like.shape)


def rounded(values: Tensor, draws: Tensor | None) -> Tensor:
    """Returns fp32 values that bf16 holds exactly. Without draws, they stay as they are."""
    if draws is None:
        return values
    return (values.view(torch.int32) + draws).bitwise_and_(-(2**16)).view(torch.float32)


def pieces(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(at, min(at + size, stop)) for at in range(start, stop, size))
