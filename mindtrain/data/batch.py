"""The rows of one micro-step."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

IGNORED = -100


@dataclass(frozen=True)
class Batch:
    input_ids: Tensor  # [rows, length], int64
    targets: Tensor  # [rows, length], int64; IGNORED where nothing is learned
    lengths: Tensor  # [rows], int64; the real tokens of each row, 0 for a filler row

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(getattr(self, f.name).to(device, non_blocking=True) for f in fields(self)))

    def split(self, rows: int) -> list["Batch"]:
        columns = (getattr(self, field.name).split(rows) for field in fields(self))
        return [Batch(*parts) for parts in zip(*columns, strict=True)]
