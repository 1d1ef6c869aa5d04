"""Rotary position embedding, in the rotate-half layout."""

import torch
from torch import Tensor


def rope_table(positions: Tensor, head_width: int, base: float) -> Tensor:
    """Cosines and sines, [2, length, 1, head_width / 2].

    Computed at each call and never a buffer, so that no backend can cast it below fp32.
    """
    exponents = torch.arange(0, head_width, 2, device=positions.device).float() / head_width
    angles = positions.float()[:, None, None] * (1.0 / base**exponents)
    return torch.stack((angles.cos(), angles.sin()))


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """x: [rows, length, heads, head_width]."""
    cos, sin = table
    first, second = x.chunk(2, dim=-1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)
