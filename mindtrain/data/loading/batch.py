"""The rows of one micro-step."""

from dataclasses import dataclass

import numpy as np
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
    # Only on a card, int32: where each sequence starts in the flattened rows, and then their end.
    bounds: Tensor | None = None

    def to(self, device: torch.device) -> "Batch":
        tensors = self._tensors()
        if self.positions is not None and device.type == "cuda":
            # Found here, because on the card the host would have to wait to learn their number.
            tensors.append(sequence_bounds(self.positions).pin_memory())
        return Batch(*(tensor.to(device, non_blocking=True) for tensor in tensors))

    def split(self, rows: int) -> list["Batch"]:
        columns = (tensor.split(rows) for tensor in self._tensors())
        return [Batch(*parts) for parts in zip(*columns, strict=True)]

    def _tensors(self) -> list[Tensor]:
        return [tensor for tensor in vars(self).values() if tensor is not None]


def sequence_bounds(positions: Tensor) -> Tensor:
    is_start = positions.numpy() == 0
    is_start[:, 0] = True  # in a filler row too
    return torch.from_numpy(np.append(np.flatnonzero(is_start), is_start.size).astype(np.int32))
