"""Several documents in a row, with no attention between them and no mask.

Variable-length flash attention takes their bounds. For every other kernel, queries and keys get
16 more features, the marks, that spell their document's number. Their product is exactly zero
within a document and hugely negative across two, so plain causal attention keeps them apart.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import MAX_SEQUENCES

_BITS = (MAX_SEQUENCES - 1).bit_length()
_PENALTY = 2.0**15  # for each bit that differs; exact in fp16


class Documents(NamedTuple):
    positions: Tensor  # [rows, length]; within each token's document
    ids: Tensor  # [rows, length]; each token's document, numbered within its row
    bounds: Tensor | None = None  # as in `Batch`

    @classmethod
    def from_positions(cls, positions: Tensor, bounds: Tensor | None = None) -> "Documents":
        return cls(positions, ((positions == 0).cumsum(dim=1) - 1).clamp(min=0), bounds)


def document_marks(ids: Tensor) -> Tensor:
    """[rows, length, 1, 16]: each bit of the number, then its complement."""
    bits = (ids[..., None, None] >> torch.arange(_BITS, device=ids.device)) & 1
    return torch.cat((bits, 1 - bits), dim=-1).bool()


def widen(q: Tensor, k: Tensor, v: Tensor, marks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On [rows, length, heads, head_width]. Flash attention wants all three of one width."""

    def marked(x: Tensor, features: Tensor) -> Tensor:
        return torch.cat((x, features.to(x.dtype).expand(*x.shape[:3], -1)), dim=-1)

    return marked(q, ~marks * -_PENALTY), marked(k, marks), F.pad(v, (0, marks.shape[-1]))
