"""Which elements of a tensor a rank holds, said in one way for every backend.

FSDP cuts a parameter into rows, tensor parallelism into rows or columns, and ZeRO cuts its flat
elements. Each of these is a few boxes, which is all that checkpoints and optimizers need to know.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    start: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + count) for at, count in zip(*self, strict=True))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def flat_span(self, shape: torch.Size) -> slice:
        """From its first element to its last, in a flattened tensor of that shape."""
        strides = [shape[axis + 1 :].numel() for axis in range(len(shape))]
        first = sum(at * stride for at, stride in zip(self.start, strides, strict=True))
        reach = sum((size - 1) * stride for size, stride in zip(self.size, strides, strict=True))
        return slice(first, first + reach + 1)


class Piece(NamedTuple):
    """The values of one box of a tensor whose whole shape is `shape`."""

    shape: torch.Size
    start: tuple[int, ...]
    values: Tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "Piece":
        return cls(tensor.shape, (0,) * tensor.dim(), tensor)

    @property
    def box(self) -> Box:
        return Box(self.start, tuple(self.values.shape))


class Layout(NamedTuple):
    """A rank's local tensor, when flattened, is these boxes of the whole, one after the other."""

    shape: torch.Size
    boxes: tuple[Box, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Layout":
        return cls(torch.Size(shape), (Box((0,) * len(shape), tuple(shape)),))

    @property
    def numel(self) -> int:
        return sum(box.numel for box in self.boxes)

    def part(self, start: int, stop: int) -> "Layout":
        """The layout of elements [start, stop) of the flattened local tensor."""
        boxes: list[Box] = []
        for box in self.boxes:
            boxes += _flat_range(box, max(start, 0), min(stop, box.numel))
            start, stop = start - box.numel, stop - box.numel
        return Layout(self.shape, tuple(boxes))

    def pieces(self, local: Tensor) -> list[Piece]:
        """Views of the local tensor, which is contiguous and may be padded at its end."""
        parts = local.view(-1)[: self.numel].split([box.numel for box in self.boxes])
        pairs = zip(self.boxes, parts, strict=False)  # with no box, split still gives one part
        return [Piece(self.shape, box.start, part.view(box.size)) for box, part in pairs]

    def fill(self, local: Tensor, read: Callable[[Box], Tensor]) -> None:
        for piece in self.pieces(local):
            piece.values.copy_(read(piece.box))


def assemble(pieces: Iterable[Piece]) -> Tensor:
    """The whole tensor on the CPU, from pieces that cover it."""
    first, *rest = pieces
    whole = torch.empty(first.shape, dtype=first.values.dtype)
    for piece in (first, *rest):
        whole[piece.box.slices] = piece.values
    return whole


def _flat_range(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Covers the box's elements [start, stop) by the end of a row, whole rows, and a start."""
    if start >= stop:
        return
    if stop - start == box.numel:
        yield box
        return
    row = Box(box.start[1:], box.size[1:])
    while start < stop:
        index, offset = divmod(start, row.numel)
        rows = 0 if offset else (stop - start) // row.numel
        count = rows * row.numel or min(stop - start, row.numel - offset)
        for inner in [row] if rows else _flat_range(row, offset, offset + count):
            yield Box((box.start[0] + index, *inner.start), (rows or 1, *inner.size))
        start += count
