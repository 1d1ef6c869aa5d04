"""Several sequences in a row, with no attention between them and no mask.

Queries and keys get 16 more features that spell their sequence's number. Their product is exactly
zero within a sequence and hugely negative across two, so plain causal attention keeps them apart:
on every device and kernel, in memory linear in length.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.data.rows import MAX_SEQUENCES

_BITS = (MAX_SEQUENCES - 1).bit_length()
_PENALTY = 2.0**15  # for each bit that differs; exact in fp16


class Packing(NamedTuple):
    positions: Tensor  # [rows, length]
    sequences: Tensor  # [rows, length]; each token's sequence, numbered within its row

    @classmethod
    def from_positions(cls, positions: Tensor) -> "Packing":
        return cls(positions, ((positions == 0).cumsum(dim=1) - 1).clamp(min=0))


def sequence_marks(sequences: Tensor) -> Tensor:
    """[rows, length, 1, 16]: each bit of the number, then its complement."""
    bits = (sequences[..., None, None] >> torch.arange(_BITS, device=sequences.device)) & 1
    return torch.cat((bits, 1 - bits), dim=-1).bool()


def widen(q: Tensor, k: Tensor, v: Tensor, marks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On [rows, length, heads, head_width]. Flash attention wants all three of one width."""

    def marked(x: Tensor, features: Tensor) -> Tensor:
        return torch.cat((x, features.to(x.dtype).expand(*x.shape[:3], -1)), dim=-1)

    return marked(q, ~marks * -_PENALTY), marked(k, marks), F.pad(v, (0, marks.shape[-1]))
