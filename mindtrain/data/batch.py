"""The rows of one micro-step."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [rows, length], int64
    targets: Tensor  # [rows, length], int64; IGNORED where nothing is learned
    lengths: Tensor  # [rows], int64; the real tokens of each row, 0 for a filler row
    # Only where rows hold sequences that must not see each other:
    positions: Tensor | None = None  # [rows, length]; 0 exactly where a sequence starts
    sequences: Tensor | None = None  # [rows, MAX_SEQUENCES]; their numbers in the data, then -1

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in self._tensors()))

    def split(self, rows: int) -> list["Batch"]:
        columns = (tensor.split(rows) for tensor in self._tensors())
        return [Batch(*parts) for parts in zip(*columns, strict=True)]

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in vars(self).values() if tensor is not None]
