"""Dealing out whole matrices among the ranks, for an optimizer that needs them, such as Muon."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from mindtrain.backends.world import World
from mindtrain.model.layout import Box, Layout
from mindtrain.optim.sharding import InPlace, Matrices, Sharding, batch_limit, split_gradients


class Replicated(Sharding):
    """All ranks have the same gradients, so each changes some matrices and sends them round."""

    def __init__(self, world: World) -> None:
        self._world = world

    def transform_gradients(self, matrices: Matrices, function: InPlace) -> None:
        ordered = sorted(split_gradients(matrices), key=lambda matrix: -_work(matrix.shape))
        loads, owners = [0] * self._world.size, []
        for matrix in ordered:
            owners.append(loads.index(min(loads)))
            loads[owners[-1]] += _work(matrix.shape)
        pairs = list(zip(ordered, owners, strict=True))
        function([matrix for matrix, owner in pairs if owner == self._world.rank])
        for matrix, owner in pairs:
            contiguous = matrix.contiguous()  # itself, but for a user's transposed parameter
            dist.broadcast(contiguous, owner)
            matrix.copy_(contiguous)


class _Matrix(NamedTuple):
    parameter: Tensor
    box: Box  # in the whole parameter
    parts: dict[int, list["_Part"]]  # by the rank that holds them


class _Part(NamedTuple):
    """The `box` of a matrix that lies in `held`, which starts at `offset` of a local tensor."""

    box: Box
    held: Box
    offset: int

    def of_gradient(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        flat = parameter.grad.view(-1)[self.offset : self.offset + self.held.numel]
        return flat.view(self.held.size)[_within(self.held, self.box)]


_Batch = list[list[_Matrix]]  # the matrices that each rank gathers


class Sharded(Sharding):
    """Each matrix goes to one rank and back, in batches of an all-to-all each way.

    All sizes are known on the host, so nothing waits for the device. Offloaded gradients pass
    through it, which is where the collectives and the products are fast.
    """

    def __init__(
        self, layouts: Callable[[Tensor], list[Layout]], device: torch.device, group: Any = None
    ) -> None:
        self._layouts, self._device, self._group = layouts, device, group
        self.rank, self._size = dist.get_rank(group), dist.get_world_size(group)
        self._schedules: dict[tuple[int, ...], list[_Batch]] = {}

    def layouts(self, parameter: Tensor) -> list[Layout]:
        return self._layouts(parameter)

    def transform_gradients(self, matrices: Matrices, function: InPlace) -> None:
        key = tuple(map(id, matrices))  # ZeRO-3 updates some parameters at a time
        if key not in self._schedules:
            self._schedules[key] = _deal(list(self._locate(matrices)), self._size)
        for batch in self._schedules[key]:
            self._transform(batch, function)

    def _locate(self, matrices: Matrices) -> Iterator[_Matrix]:
        for parameter, rows in matrices.items():
            layouts = self.layouts(parameter)
            whole = Layout.whole(layouts[0].shape)
            edges = [0, *itertools.accumulate(count * whole.shape[-1] for count in rows)]
            for start, stop in itertools.pairwise(edges):
                (box,) = whole.part(start, stop).boxes
                parts = ((r, list(_parts(box, layout))) for r, layout in enumerate(layouts))
                yield _Matrix(parameter, box, {rank: some for rank, some in parts if some})

    def _transform(self, batch: _Batch, function: InPlace) -> None:
        views = [
            [part.of_gradient(m.parameter) for m in some for part in m.parts.get(self.rank, ())]
            for some in batch
        ]
        owned = batch[self.rank]
        lent = [sum(view.numel() for view in some) for some in views]
        borrowed = [sum(_held(matrix, rank) for matrix in owned) for rank in range(self._size)]
        local = list(itertools.chain(*views))
        gathered = self._all_to_all(self._packed(local), lent, borrowed)
        cursors = [0, *itertools.accumulate(borrowed)]  # into what came from each rank
        for matrix in owned:
            _transform_whole(matrix, gathered, cursors, function)
        returned = self._all_to_all(gathered, borrowed, lent)
        for view, values in _beside(local, returned):
            view.copy_(values)

    def _packed(self, views: list[Tensor]) -> Tensor:
        packed = torch.empty(sum(view.numel() for view in views), device=self._device)
        for view, place in _beside(views, packed):
            place.copy_(view)
        return packed

    def _all_to_all(self, sent: Tensor, counts: list[int], counts_received: list[int]) -> Tensor:
        received = sent.new_empty(sum(counts_received))
        dist.all_to_all_single(received, sent, counts_received, counts, group=self._group)
        return received


def _transform_whole(
    matrix: _Matrix, gathered: Tensor, cursors: list[int], function: InPlace
) -> None:
    """Joins the matrix's parts, and writes the result over them. It advances the cursors."""
    whole = gathered.new_empty(matrix.box.size)
    pairs: list[tuple[Tensor, Tensor]] = []
    for rank, parts in matrix.parts.items():
        places = [whole[_within(matrix.box, part.box)] for part in parts]
        pairs += _beside(places, gathered[cursors[rank] :])
        cursors[rank] += _held(matrix, rank)
    for place, values in pairs:
        place.copy_(values)
    function([whole.view(matrix.box.size[-2:])])
    for place, values in pairs:
        values.copy_(place)


def _deal(matrices: list[_Matrix], ranks: int) -> list[_Batch]:
    """Each matrix goes to the rank with the least work in its batch, which lasts as the slowest.

    Alike matrices go together, and the ranks that hold them take turns: on ZeRO-1 and 2 a matrix
    is mostly on one rank, and no rank is to send more than twice what one may gather.
    """
    seen: Counter[Any] = Counter()

    def order(matrix: _Matrix) -> tuple[int, int]:
        work, holder = _work(matrix.box.size), min(matrix.parts)
        seen[work, holder] += 1
        return -work, seen[work, holder]

    limit = batch_limit(max(matrix.box.numel for matrix in matrices))
    batches: list[_Batch] = []
    total, work, gathered, sent = ([0] * ranks for _ in range(4))
    for matrix in sorted(matrices, key=order):
        owner = min(range(ranks), key=lambda rank: (work[rank], total[rank]))
        sends_too_much = any(sent[rank] + _held(matrix, rank) > 2 * limit for rank in matrix.parts)
        if not batches or sends_too_much or gathered[owner] + matrix.box.numel > limit:
            batches.append([[] for _ in range(ranks)])
            work, gathered, sent = ([0] * ranks for _ in range(3))
            owner = total.index(min(total))
        batches[-1][owner].append(matrix)
        work[owner] += _work(matrix.box.size)
        total[owner] += _work(matrix.box.size)
        gathered[owner] += matrix.box.numel
        for rank in matrix.parts:
            sent[rank] += _held(matrix, rank)
    return batches


def _work(shape: Sequence[int]) -> int:
    """In proportion to the products of a Newton-Schulz iteration."""
    short, long = sorted(shape[-2:])
    return short**2 * (2 * long + short)


def _held(matrix: _Matrix, rank: int) -> int:
    return sum(part.box.numel for part in matrix.parts.get(rank, ()))


def _parts(box: Box, layout: Layout) -> Iterator[_Part]:
    offset = 0
    for held in layout.boxes:
        pairs = list(zip(box.slices, held.slices, strict=True))
        start = tuple(max(a.start, b.start) for a, b in pairs)
        size = tuple(min(a.stop, b.stop) - max(a.start, b.start) for a, b in pairs)
        if min(size) > 0:
            yield _Part(Box(start, size), held, offset)
        offset += held.numel


def _within(outer: Box, inner: Box) -> tuple[slice, ...]:
    start = tuple(a - b for a, b in zip(inner.start, outer.start, strict=True))
    return Box(start, inner.size).slices


def _beside(views: list[Tensor], flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each view with the next elements of `flat`, in its shape."""
    at = 0
    for view in views:
        yield view, flat[at : at + view.numel()].view(view.shape)
        at += view.numel()
