"""AdamW with both moments in 8 bits, in torchao's format.

Each rank cuts its own share of a parameter into blocks, so no block spans two ranks. A checkpoint
has the moments in fp32, which any layout can read, and the scales that give the same codes again.
With bf16 weights, a parameter that is whole on its rank is saved as its codes instead.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mindtrain.errors import require_extra
from mindtrain.kernels.adamw import BLOCK, LOWEST_CODES, TEMPORARY_BYTES, Coded, codebook
from mindtrain.kernels.choice import Kernels
from mindtrain.model.layout import Box, Layout, Piece
from mindtrain.model.spec import ModelSpec
from mindtrain.optim.base import Groups, OptimizerSpec, largest_piece
from mindtrain.optim.piecewise import MOMENTS, PiecewiseAdamW, moment_pieces
from mindtrain.optim.sharding import WHOLE, Sharding
from mindtrain.optim.shares import ReadSlot, Saved, Share, Slots

SMALLEST = 4096  # a smaller parameter keeps fp32 moments
_PARTS = ("codes", "scale", "rest")


def _blocks(count: int, whole: int) -> int:
    """For a share of `count` values, of a parameter with `whole`. The last few stay in fp32."""
    return count // BLOCK if whole >= SMALLEST else 0


class AdamW8bitSpec(OptimizerSpec):
    has_8bit_state = True

    def validate(self, spec: ModelSpec) -> None:
        require_extra("torchao", "--optimizer adamw8bit", extra="adamw8bit")

    def build(
        self,
        groups: Groups,
        kernels: Kernels,
        compiled: bool,
        dtype: torch.dtype,
        sharding: Sharding = WHOLE,
    ) -> PiecewiseAdamW:
        return PiecewiseAdamW(groups, self.config, kernels, compiled, sharding)

    def state_bytes(self, spec: ModelSpec, kernels: Kernels, shards: int = 1) -> tuple[int, int]:
        sizes = [info.shape.numel() for info in spec.parameters.values() if info.is_trained]
        blocks = sum(shards * _blocks(size // shards, size) for size in sizes)
        state = 8 * sum(sizes) - blocks * (6 * BLOCK - 8)
        piece = min(largest_piece(spec, kernels), max(sizes) // shards)
        return state, 0 if kernels.adamw8bit == "triton" else TEMPORARY_BYTES["coded"] * piece

    def allocate_state(self, optimizer: Any, parameters: Iterable[Tensor]) -> None:
        for p in parameters:
            blocks = _blocks(p.numel(), optimizer.sharding.layouts(p)[0].shape.numel())
            state = optimizer.state[p] = {"step": torch.zeros((), device=p.device)}
            for slot in MOMENTS:
                state[f"{slot}_codes"] = p.new_zeros(blocks, BLOCK, dtype=torch.uint8)
                state[f"{slot}_scale"] = torch.zeros(blocks, device=p.device)
                state[f"{slot}_rest"] = torch.zeros(p.numel() - blocks * BLOCK, device=p.device)

    def export(self, optimizer: Any, share: Share) -> Slots:
        state = optimizer.state[share.tensor]
        first, total = _place_of_scales(optimizer.sharding, share.tensor)
        if share.is_first:
            yield "step", Piece.whole(state["step"])
        for slot in MOMENTS:
            scales = state[f"{slot}_scale"]
            if len(scales) and share.replica == 0:
                yield f"{slot}_scale", Piece(torch.Size([total]), (first,), scales)
            if not (self.rounds and len(scales) and _is_whole(optimizer.sharding, share.tensor)):
                values = _on_the_host(state, slot, share.span, optimizer.piece)
                yield from ((slot, piece) for piece in share.pieces_of_span(values))
                continue
            for name in (f"{slot}_codes", f"{slot}_rest"):
                own = share._replace(layout=Layout.whole(state[name].shape))
                yield from ((name, piece) for piece in own.pieces(state[name]))

    def restore(self, optimizer: Any, share: Share, read: ReadSlot) -> None:
        state, step = optimizer.state[share.tensor], read("step")
        first, total = _place_of_scales(optimizer.sharding, share.tensor)
        assert step is not None
        state["step"].copy_(step.whole())
        for slot, lowest_code in zip(MOMENTS, LOWEST_CODES, strict=True):
            parts = {f"{slot}_{part}": read(f"{slot}_{part}") for part in _PARTS}
            if all(parts.values()) and _is_whole(optimizer.sharding, share.tensor):
                for name, part in parts.items():
                    state[name].copy_(part.whole())  # type: ignore[union-attr]
                continue
            saved, scales, count = read(slot), parts[f"{slot}_scale"], len(state[f"{slot}_scale"])
            assert saved is not None, slot
            own = None
            if count and scales and scales.shape == (total,):
                own = scales.read(Box((first,), (count,))).to(share.tensor.device)
            values = saved.fill(torch.empty(share.layout.numel), share.layout)
            for span, moment in moment_pieces(state, slot, optimizer.piece):
                if isinstance(moment, Coded):
                    blocks = None if own is None else own[span.start // BLOCK : span.stop // BLOCK]
                    _encode(moment, values[span].to(moment.codes.device), lowest_code, blocks)
                else:
                    moment.copy_(values[span])


def decoded(read: ReadSlot, slot: str, shape: torch.Size) -> Saved | None:
    """A moment that was saved as its codes, for another optimizer or another layout to read."""
    codes, scales, rest = (read(f"{slot}_{part}") for part in _PARTS)
    if not (codes and scales and rest):
        return None
    require_extra("torchao", "Resuming a run of adamw8bit", extra="adamw8bit")
    book = codebook(MOMENTS[slot], torch.device("cpu"))

    def values_of(box: Box) -> Tensor:
        span, blocks = box.flat_span(shape), codes.shape[0]
        first = min(span.start // BLOCK, blocks)
        count = min(-(-span.stop // BLOCK), blocks) - first
        own = codes.read(Box((first, 0), (count, BLOCK))), scales.read(Box((first,), (count,)))
        values = Coded(*own, book).values()
        if span.stop > blocks * BLOCK:
            values = torch.cat((values, rest.whole()))
        strides = torch.empty(shape, device="meta").stride()
        return values.as_strided(box.size, strides, span.start - first * BLOCK)

    return Saved(shape, values_of)


def _is_whole(sharding: Sharding, parameter: Tensor) -> bool:
    return len(sharding.layouts(parameter)) == 1


def _place_of_scales(sharding: Sharding, parameter: Tensor) -> tuple[int, int]:
    """All ranks' scales are saved end to end. Returns where this one's start, and the total."""
    counts = [_blocks(layout.numel, layout.shape.numel()) for layout in sharding.layouts(parameter)]
    return sum(counts[: sharding.rank]), sum(counts)


def _encode(moment: Coded, values: Tensor, lowest_code: int, scales: Tensor | None) -> None:
    """The saved scales give the same codes again, unless they are those of another layout."""
    if scales is not None:
        moment.store(values, lowest_code, scales)
    if scales is None or not moment.values().equal(values):
        moment.store(values, lowest_code)


def _on_the_host(state: dict[str, Tensor], slot: str, span: slice, piece: int) -> Tensor:
    """These elements of a moment in fp32, for which the device may have no room."""
    values = torch.empty(span.stop - span.start)
    for part, moment in moment_pieces(state, slot, piece):
        first, last = max(span.start, part.start), min(span.stop, part.stop)
        if first < last:
            plain = moment.values() if isinstance(moment, Coded) else moment
            own = plain[first - part.start : last - part.start]
            values[first - span.start : last - span.start] = own
    return values
