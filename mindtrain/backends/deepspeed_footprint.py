"""What each ZeRO stage holds at each moment of a step, as in DeepSpeed's three optimizers."""

import bisect
import itertools
from dataclasses import replace
from typing import Any

import torch

from mindtrain.backends.footprint import Footprint, Held, Progress, Sizes

_WIDTHS = {"fp32": 4, "bf16": 2, "bfp16": 2, "fp16": 2}
_NORM = 8  # DeepSpeed takes a gradient's norm from a copy in float64


class ZeroFootprint:
    """Counts are of parameters, and a width is the bytes of each."""

    def __init__(
        self, sizes: Sizes, config: dict[str, Any], dtype: torch.dtype, ranks: int, is_cuda: bool
    ) -> None:
        self.sizes, self.dtype, self.ranks, self.is_cuda = sizes, dtype, ranks, is_cuda
        self.zero = zero = config["zero_optimization"]
        self.width, self.sent_width = (
            dtype.itemsize,
            _WIDTHS.get(config["communication_data_type"], 4),
        )
        self.stage, self.bucket = zero["stage"], int(zero["reduce_bucket_size"])
        self.shard = sizes.trained / ranks
        self.accumulates = config["gradient_accumulation_steps"] > 1
        self.offloads = zero["offload_optimizer"]["device"] == "cpu"
        self.copies = ranks > 1 and not is_cuda  # gloo gathers and scatters through a copy

    def footprint(self, state: tuple[int, int], gathers_matrices: bool = False) -> Footprint:
        """`state` is the optimizer's `state_bytes`. Matrices are gathered on the device."""
        if self.stage == 3:
            held = self._stage_3()
        elif self.stage == 1 and self.dtype == torch.bfloat16 and not self.offloads:
            held = self._stage_1_in_bf16()
        else:
            held = self._stages_1_and_2()
        optimizer, temporaries = held.optimizer + state[0] / self.ranks, state[1]
        on_device = temporaries if gathers_matrices or not self.offloads else 0
        frozen = 4 * (self.sizes.total - self.sizes.trained) / self.ranks  # in fp32, to be saved
        return replace(
            held,
            optimizer=0 if self.offloads else optimizer,
            late_buffers=max(held.late_buffers, on_device),
            host=held.host + frozen + optimizer * self.offloads + temporaries - on_device,
            runtime=100 * 2**20,
            cuts_tensors=True,
            saves_in_fp32=True,
            casts_weights=True,
        )

    def _stage_1_in_bf16(self) -> Footprint:
        """Each gradient is added to a whole fp32 one as it comes. That is reduced in place."""
        sizes, whole = self.sizes, 4 * self.sizes.trained
        return Footprint(
            weights=2 * sizes.total,
            gradients=whole,
            optimizer=4 * self.shard,
            during=lambda at: Held(whole, (2 + 4) * at.latest * at.is_handover),
            late_buffers=2 * sizes.trained * self.copies,
        )

    def _stages_1_and_2(self) -> Footprint:
        sizes, width, shard, bucket = self.sizes, self.width, self.shard, self.bucket
        overlaps, is_whole = self.zero["overlap_comm"], self.stage == 1
        kept_width = 4 if is_whole else width  # of the gradients that wait to be reduced
        buckets = (2 if overlaps else 1) * kept_width * bucket
        spare = width * sizes.largest * self.offloads  # once on the device, and once on the host
        touched, cut = _partition(sizes.each_trained, self.ranks, bucket)
        sharing = max((size for size in sizes.each_trained if size < bucket), default=0)
        # 16-bit gradients add up in an fp32 shard. fp32 ones are copied whole, or go to the host.
        own = 4 * shard if width == 2 else 0 if self.offloads else 4 * touched
        # In fp32, stage 2 makes that anew in each micro-step, beside the sum so far.
        earlier = own if self.accumulates and not is_whole else 0
        current = own if width == 4 or not earlier else 0

        def reducing(count: int) -> float:
            """Of a tensor that fills the bucket by itself, and otherwise of a full bucket."""
            size, is_alone = max(count, bucket), count >= bucket
            joined = kept_width * min(size, bucket + shard) if count in cut or not is_alone else 0
            converted = self.sent_width * size if self.sent_width != kept_width else 0
            widened = 4 * min(count if is_alone else sharing, shard) if self.sent_width == 2 else 0
            norm = _NORM * min(count, shard) if self.offloads and width == 4 else 0
            return max(joined + converted + widened, norm)

        def during(at: Progress) -> Held:
            gradients: float
            if is_whole and not overlaps:  # nothing is reduced until the backward pass is over
                gradients = 4 * (sizes.trained if self.accumulates else at.finished)
                return Held(gradients, spare + buckets + arriving(at))
            if not at.finished:
                whole = is_whole and self.accumulates
                return Held(4 * sizes.trained if whole else earlier, spare + buckets * whole)
            # A gradient that fits the bucket moves there. A larger one is reduced when the next
            # arrives, and some ranks then keep it until the backward pass is over.
            large = sizes.finished_above(bucket, at.finished - at.latest * at.is_handover)
            waiting = at.earlier if at.is_handover else at.latest
            if not (is_whole or width == 2 or (self.offloads and self.accumulates)):
                large = waiting if waiting > bucket else 0
            gradients = (
                earlier + current + kept_width * (large if is_whole else min(large, touched))
            )
            if is_whole and self.accumulates:
                gradients = max(gradients + 4 * (sizes.trained - at.finished), 4 * sizes.trained)
            sending = reducing(at.earlier) if at.is_handover else 0
            return Held(gradients, spare + buckets + arriving(at) + sending)

        def arriving(at: Progress) -> int:
            widened = 4 if is_whole and width == 2 else 0
            cloned = kept_width if self.offloads and at.latest > bucket else 0
            return (width + max(widened, cloned)) * at.latest * at.is_handover

        last = sizes.in_backward_order[-1]
        ending = sum(during(Progress(sizes.trained, last, 0, False))) + reducing(last)
        if is_whole and not overlaps:
            ending += own
        norm = _NORM * min(sizes.largest, shard)
        late = (
            ending,
            ending - reducing(last) + norm if self.offloads and width == 2 else 0,
            own + spare + (0 if self.offloads else max(norm, 4 * shard if width == 4 else 0)),
            spare + width * sizes.trained * self.copies,  # the new weights are gathered
            width * (sizes.largest + shard),  # at the start, a shard is copied to make the masters
        )
        # With the gradients, and a copy of the new weights on their way to the device.
        sums = 4 * shard if width == 4 and self.accumulates else 0
        return Footprint(
            weights=width * sizes.total,
            gradients=own,
            optimizer=4 * shard,
            during=during,
            late_buffers=max(late) - own,
            host=(4 + width) * shard + sums + spare if self.offloads else 0,
        )

    def _stage_3(self) -> Footprint:
        sizes, width, shard, bucket = self.sizes, self.width, self.shard, self.bucket
        weights = width * sizes.total / self.ranks
        offloads_weights = self.zero["offload_param"]["device"] == "cpu"
        gradients, fixed = 0 if self.offloads else 4 * shard, self.sent_width * bucket
        gathers = self.ranks > 1 or offloads_weights

        def reducing(count: int) -> float:
            """A bucket is sorted by rank. A larger tensor is sent by itself, in the same type."""
            size, is_copied = max(count, bucket), count <= bucket or self.sent_width != width
            norm = _NORM * count / self.ranks * self.offloads
            return self.sent_width * size * is_copied + max(
                self.sent_width * size * self.copies, norm
            )

        # The root is let go after the forward pass, and gathered again for the backward pass.
        # Several tensors come in one flat buffer, and are copied out of it.
        small = self.zero["stage3_param_persistence_threshold"]
        is_copied = self.copies or sum(size > small for size in sizes.each_in_root) > 1
        root_buffer = width * sizes.root * (is_copied and self.ranks > 1)

        def during(at: Progress) -> Held:
            root = fixed + width * sizes.root * gathers
            if at.is_handover and at.finished == 0:
                return Held(gradients, root + root_buffer)
            place = sizes.place(at.finished - at.latest * at.is_handover)
            # Around the loss head it holds the last block, and prefetches the one before.
            in_head = at.finished - at.latest * at.is_handover < sizes.head
            block = sizes.blocks[-1] if in_head else place.weights
            ahead = sum(sizes.blocks[-2:-1]) if in_head else place.next_weights
            held = root + width * ((block + ahead) * gathers + place.finished)
            if not at.is_handover:
                # In a run's first step, one more block is still gathered at the head.
                return Held(gradients, held + width * ahead * (self.copies or in_head * gathers))
            sending: float = 0 if at.earlier else root_buffer
            if in_head and at.earlier:
                sending = width * at.earlier + reducing(at.earlier)
            elif not in_head and sizes.place(at.finished).finished == 0:  # the block's, together
                sending = reducing(sizes.largest_in_block)
            return Held(gradients, held + width * at.latest + sending)

        last = sizes.in_backward_order[-1]
        # An update copies a part of the gradients. fp16's check for overflow copies them all.
        check = (4 + 1) * shard if self.dtype == torch.float16 else 0
        part = min(shard, self.zero["sub_group_size"] + sizes.largest / self.ranks)
        update = 0 if self.offloads else max(4 * part, check, _NORM * sizes.largest / self.ranks)
        ending = width * (sizes.root * gathers + last) + reducing(last)
        # The host has the gradients twice: as they add up, and as the optimizer reads them.
        host = 2 * 4 * shard + check if self.offloads else 0
        return Footprint(
            weights=0 if offloads_weights else weights,
            gradients=gradients,
            optimizer=4 * shard if width == 2 or self.offloads else 0,  # else they are the weights
            during=during,
            late_buffers=fixed + max(ending, update),
            host=host + weights * offloads_weights,
        )


def _partition(sizes: list[int], ranks: int, bucket: int) -> tuple[int, set[int]]:
    """Cuts tensors, laid end to end, into equal shards.

    Returns the most that one rank's shard touches, and the sizes of the tensors that are cut
    within a bucket of their start. Such a piece is sent together with the next.
    """
    starts = [0, *itertools.accumulate(sizes)]
    edges = [starts[-1] * rank // ranks for rank in range(ranks + 1)]
    below = [starts[bisect.bisect_right(starts, edge) - 1] for edge in edges]
    above = [starts[bisect.bisect_left(starts, edge)] for edge in edges]
    touched = max(stop - start for start, stop in zip(below, above[1:], strict=False))
    cuts = zip(below, edges, above, strict=True)
    return touched, {stop - start for start, edge, stop in cuts if edge - start <= bucket}
