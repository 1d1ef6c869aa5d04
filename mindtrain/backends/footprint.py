"""What a backend tells the planner about the memory that it holds."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from mindtrain.model.spec import ModelSpec


class Progress(NamedTuple):
    """How far a backward pass has come, in parameters whose gradient is complete."""

    finished: int
    latest: int  # those of them in the last tensor
    earlier: int  # and in the one before
    is_handover: bool  # the instant when the backend is given `latest`, and not the time after it


class Held(NamedTuple):
    gradients: float
    buffers: float


@dataclass(frozen=True)
class Footprint:
    """The bytes that a backend holds on each device, apart from activations."""

    weights: float
    gradients: float  # they appear during the first backward pass
    optimizer: float
    persistent_gradients: float = 0  # the part of `gradients` that is never freed
    during: Callable[[Progress], Held] | None = None  # if they do more than appear one by one
    buffers: float = 0  # for communication, throughout the forward and backward pass
    late_buffers: float = 0  # at their largest once the activations are gone
    activations: float = 0  # of the micro-batches that wait beside the one at work
    side_streams: float = 0  # buffers made on other CUDA streams, which then make the gradients too
    host: float = 0  # offloaded, per rank
    runtime: int = 0  # what the library itself takes, where the device is the host
    cuts_tensors: bool = False  # Several ranks each hold a part of every tensor.
    saves_in_fp32: bool = False  # the weights, whatever the model stores them in
    casts_weights: bool = False  # 16-bit weights and residual stream, in place of autocast
    keeps_copies: bool = False  # of the blocks' matrices in 16 bits, counted in `weights`
    sums_in_place: bool = False  # The head and the embeddings find a `.grad` in bf16 to add to.


class Place(NamedTuple):
    """Counts of parameters around the block that runs backward. Zero where there is none."""

    weights: int
    finished: int
    next_weights: int
    previous_gradients: int
    behind: int  # the gradients of all the blocks that are done


class Sizes:
    """Counts of parameters. The root holds those that are in no block."""

    def __init__(self, spec: ModelSpec, width: int = 1) -> None:
        """Quantized codes count as the parameters of `width` bytes that would take their room."""
        sizes = [
            (info, info.shape.numel() // (1 if info.dtype.is_floating_point else width))
            for info in spec.parameters.values()
        ]
        trained = [(info, size) for info, size in sizes if info.is_trained]
        self.each, self.each_trained = ([size for _, size in some] for some in (sizes, trained))
        self.total, self.trained = sum(self.each), sum(self.each_trained)
        self.largest = max(self.each_trained)
        self.each_in_root = [size for info, size in sizes if info.block is None]
        self.root = sum(self.each_in_root)
        self.trained_root = sum(n for info, n in trained if info.block is None)
        self.blocks, self.trained_blocks = (
            [sum(size for info, size in some if info.block == i) for i in range(spec.num_blocks)]
            for some in (sizes, trained)
        )
        self.block = max(self.blocks)
        # The root's gradients come before the blocks', but for those of the embeddings.
        tables = [n for info, n in trained if info.block is None and info.role == "embedding"]
        head = [n for info, n in trained if info.block is None and info.role != "embedding"]
        inner = [n for info, n in reversed(trained) if info.block is not None]
        self.head, self.largest_in_block = sum(head), max(inner, default=0)
        self.in_backward_order = [*sorted(head, reverse=True), *inner, *sorted(tables)]

    def place(self, finished: int) -> Place:
        """Where a backward pass is, once so many parameters have their gradient."""
        if finished < self.head:
            return Place(0, 0, self.blocks[-1], 0, 0)
        behind = previous = 0
        for index in reversed(range(len(self.blocks))):
            inside = finished - self.head - behind
            if inside < self.trained_blocks[index]:
                ahead = self.blocks[index - 1] if index else 0
                return Place(self.blocks[index], inside, ahead, previous, behind)
            previous = self.trained_blocks[index]
            behind += previous
        return Place(0, finished - self.head - behind, 0, previous, behind)

    def finished_above(self, size: int, finished: int) -> int:
        """How many of those parameters are in tensors above that size."""
        order = self.in_backward_order
        ends = zip(order, itertools.accumulate(order), strict=True)
        return sum(count for count, end in ends if count > size and end <= finished)
