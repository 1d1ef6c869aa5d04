"""Low-rank adapters. Each matrix inside a fused one has its own, under PEFT's name for it."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Parts = Mapping[str, int]  # the matrices in a fused one, with their rows


def is_adapter(name: str) -> bool:
    return name.endswith(("_proj_a", "_proj_b"))


def joint_factors(parts: Parts, read: Callable[[str], Tensor | None]) -> tuple[Tensor, Tensor]:
    """A and B for the whole fused matrix, from the factors of those parts that have them."""
    a = torch.cat([factor for part in parts if (factor := read(f"{part}_a")) is not None])
    b = [
        a.new_zeros(rows, 0) if (factor := read(f"{part}_b")) is None else factor
        for part, rows in parts.items()
    ]
    return a, torch.block_diag(*b)
