"""The rounding noise of a rank's share of a parameter: a function of seed, step and position."""

import torch
from torch import Tensor

from mindtrain.kernels.rounding import Noise
from mindtrain.model.layout import Box, Layout
from mindtrain.optim.sharding import Sharding
from mindtrain.seeds import derive_seed


class ShareNoise:
    def __init__(self, parameter: Tensor, name: str, seed: int, sharding: Sharding) -> None:
        self._key, self._device = derive_seed(seed, name), parameter.device
        self._layout = sharding.layouts(parameter)[sharding.rank]
        self._first = _first_if_unbroken(self._layout)

    def of(self, part: slice) -> Noise:
        """For these flat elements of the share."""
        if self._first is not None:
            return Noise(self._key, self._first + part.start)
        boxes = self._layout.part(part.start, part.stop).boxes
        return Noise(self._key, torch.cat([self._positions(box) for box in boxes]))

    def _positions(self, box: Box) -> Tensor:
        positions = torch.zeros((), dtype=torch.int32, device=self._device)
        for edge, size in zip(box.slices, self._layout.shape, strict=True):
            indices = torch.arange(edge.start, edge.stop, dtype=torch.int32, device=self._device)
            positions = positions[..., None] * size + indices
        return positions.flatten()


def _first_if_unbroken(layout: Layout) -> int | None:
    spans = [box.flat_span(layout.shape) for box in layout.boxes]
    if not spans:
        return 0
    return spans[0].start if spans[-1].stop - spans[0].start == layout.numel else None
