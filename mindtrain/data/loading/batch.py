"""The rows of one micro-step."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mindtrain.constants import IGNORED


@dataclass(frozen=True)
class Batch:
    """A subclass may add tensors whose first dimension is the rows. They move and split too."""

    input_ids: Tensor  # [rows, length], int64
    targets: Tensor  # [rows, length], int64; the next tokens, or IGNORED where nothing is learned
    lengths: Tensor  # [rows], int64; the real tokens of each row, 0 for a filler row
    # Packed rows, whose sequences must not see each other, also have these two.
    positions: Tensor | None = None  # [rows, length]; 0 exactly where a sequence starts
    sequences: Tensor | None = None  # [rows, MAX_SEQUENCES]; their numbers in the data, then -1
    # On CUDA they get this too: where each sequence starts in the flattened rows, then the end.
    bounds: Tensor | None = None  # int32

    def count_targets(self) -> int:
        return int((self.targets != IGNORED).numpy().sum())

    def count_sequences(self) -> int:
        is_sequence = self.lengths > 0 if self.sequences is None else self.sequences >= 0
        return int(is_sequence.numpy().sum())

    def to(self, device: torch.device) -> Self:
        tensors = self._tensors()
        if self.positions is not None and device.type == "cuda":
            # On the device, the host would have to wait to learn how many sequences there are.
            tensors["bounds"] = sequence_bounds(self.positions).pin_memory()
        return replace(self, **{k: v.to(device, non_blocking=True) for k, v in tensors.items()})

    def split(self, rows: int) -> list[Self]:
        columns = {name: tensor.split(rows) for name, tensor in self._tensors().items()}
        parts = zip(*columns.values(), strict=True)
        return [replace(self, **dict(zip(columns, part, strict=True))) for part in parts]

    def _tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def sequence_bounds(positions: Tensor) -> Tensor:
    is_start = positions.numpy() == 0
    is_start[:, 0] = True  # in a filler row too
    return torch.from_numpy(np.append(np.flatnonzero(is_start), is_start.size).astype(np.int32))
