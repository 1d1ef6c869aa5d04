"""Low-rank adapters. Each matrix inside a fused one has its own, under PEFT's name for it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Parts = Mapping[str, int]  # the matrices in a fused one, with their rows


def is_adapter(name: str) -> bool:
    return name.endswith(("_proj_a", "_proj_b"))


def joint_factors(parts: Parts, read: Callable[[str], Tensor | None]) -> tuple[Tensor, Tensor]:
    """A and B for the whole fused matrix, from the factors of those parts that have them."""
    factors = [(read(f"{part}_a"), read(f"{part}_b"), rows) for part, rows in parts.items()]
    a = torch.cat([factor for factor, _, _ in factors if factor is not None])
    b = [a.new_zeros(rows, 0) if factor is None else factor for _, factor, rows in factors]
    return a, torch.block_diag(*b)
