"""Training on rows that begin with the same prompt, which is then computed once.

The model gets the rows' distinct tokens as one row, without padding. Only attention needs the rows
themselves, and it takes them by index, so that the gradients of a prompt's copies add up.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindtrain.kernels.attention import AttentionContext, attend
from mindtrain.kernels.choice import Kernels


@dataclass(frozen=True, eq=False)
class SharedPrompts:
    """It is the model's `kv_cache`, as it knows the positions and does the attention."""

    places: Tensor  # [distinct]: where each first stands in the flattened rows
    positions: Tensor  # [distinct]
    sources: Tensor  # [rows, length]: which of them stands at each place

    @classmethod
    def find(
        cls, ids: NDArray[np.int64], lengths: NDArray[np.int64], prompt_lengths: NDArray[np.int64]
    ) -> "SharedPrompts":
        """Rows share a prompt if they are neighbours."""
        columns, sources = np.arange(ids.shape[1]), np.zeros_like(ids)
        shared = np.zeros_like(lengths)
        for row, size in enumerate(prompt_lengths[1:], 1):
            is_same = np.array_equal(ids[row, :size], ids[row - 1, :size])
            shared[row] = size if is_same and size == prompt_lengths[row - 1] else 0
        is_own = (columns >= shared[:, None]) & (columns < lengths[:, None])
        is_own[0, 0] = True  # Rows that are all filler must run the model too.
        places = np.flatnonzero(is_own)
        sources[is_own] = np.arange(len(places))
        for row in np.flatnonzero(shared).tolist():
            sources[row, : shared[row]] = sources[row - 1, : shared[row]]
        return cls(*map(torch.from_numpy, (places, places % ids.shape[1], sources)))

    def to(self, device: torch.device) -> "SharedPrompts":
        return SharedPrompts(*(x.to(device, non_blocking=True) for x in vars(self).values()))

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernels: Kernels,
        layer: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """The inputs and the result are [1, distinct, heads, head_width]."""
        shape, index = self.sources.shape, self.sources.flatten()
        q, k, v = (x.squeeze(0).index_select(0, index).unflatten(0, shape) for x in (q, k, v))
        window = window if window and window < shape[1] else None
        context = AttentionContext(self.positions, window=window)
        result = attend(q, k, v, context, kernels, scale=scale)
        return result.flatten(0, 1).index_select(0, self.places)[None]
