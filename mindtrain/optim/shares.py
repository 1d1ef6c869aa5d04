"""A rank's share of a parameter, which is all that an optimizer sees of it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mindtrain.model.layout import Box, Layout, Piece


class Share(NamedTuple):
    """`replicas` ranks hold the same share, and each of them saves a part of it."""

    tensor: Tensor  # a plain one, perhaps flat or empty
    layout: Layout
    replica: int = 0
    replicas: int = 1

    @property
    def is_first(self) -> bool:
        """True on the one rank that saves the parameter's scalars."""
        has_origin = any(not any(box.start) for box in self.layout.boxes)
        return self.replica == 0 and (has_origin or not self.layout.shape.numel())

    @property
    def span(self) -> slice:
        """The flat elements that this rank saves. They are whole rows, so a vector is not cut."""
        count, row = self.layout.numel, self.layout.shape[-1:].numel() or 1
        each = -(-count // (row * self.replicas)) * row
        return slice(min(count, self.replica * each), min(count, (self.replica + 1) * each))

    def pieces(self, like_tensor: Tensor) -> list[Piece]:
        return self.pieces_of_span(like_tensor.detach().reshape(-1)[self.span])

    def pieces_of_span(self, values: Tensor) -> list[Piece]:
        if self.is_first and not self.layout.shape.numel():
            return [Piece.whole(values.view(self.layout.shape))]
        return self.layout.part(self.span.start, self.span.stop).pieces(values)


class Saved(NamedTuple):
    """A tensor in a checkpoint."""

    shape: torch.Size
    read: Callable[[Box], Tensor]

    def whole(self) -> Tensor:
        return self.read(Layout.whole(self.shape).boxes[0])

    def fill(self, local: Tensor, layout: Layout) -> Tensor:
        contiguous = local.contiguous()  # the same tensor, but for a user's transposed parameter
        layout.fill(contiguous, self.read)
        return local.copy_(contiguous)


ReadSlot = Callable[[str], Saved | None]  # gives a parameter's saved state, such as exp_avg
Slots = Iterator[tuple[str, Piece]]
