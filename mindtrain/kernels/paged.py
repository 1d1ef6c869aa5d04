"""Attention over a KV cache in blocks, so that sequences can share it and their prefixes.

A forward pass takes one row of tokens: a span of each sequence, end to end. Neighbouring spans of
one length form a group, which is attended to in one call. The reference gathers a group's blocks
and masks the rest. The Triton kernel, for spans of one token, reads the blocks where they lie.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindtrain.kernels.attention import AttentionContext, attend
from mindtrain.kernels.choice import Kernels

BLOCK = 16  # tokens
# A CPU wants a group's keys and values to stay in its cache. A GPU wants few launches.
_GATHERED_BYTES = {"cpu": 2**21}
_GATHERED_BYTES_ELSEWHERE = 2**28
_MASKED_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each length


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class Span(NamedTuple):
    """The positions [start, stop) of a sequence, whose keys and values lie in `blocks`."""

    blocks: Sequence[int]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def slots(self) -> list[int]:
        return [self.blocks[p // BLOCK] * BLOCK + p % BLOCK for p in range(self.start, self.stop)]

    def table(self, width: int) -> list[int]:
        """It is padded with its own first block. Masking would not hide another's NaN."""
        used = blocks_for(self.stop)
        return [*self.blocks[:used], *[self.blocks[0]] * (width - used)]


class Group(NamedTuple):
    tokens: slice  # of the pass
    rows: int
    # [rows, blocks]; or the slots of one sequence, if they are consecutive; or None, if the spans
    # start at position 0 and so need no cache.
    table: Tensor | slice | None


class KVCache:
    def __init__(
        self,
        layers: int,
        blocks: int,
        kv_heads: int,
        width: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        # A token's key heads are followed by its value heads, so that one copy moves both.
        shape = (layers, blocks, BLOCK, 2 * kv_heads, width)
        self.store = torch.empty(shape, dtype=dtype, device=device)
        self.layers = self.store.unbind()
        limit = _GATHERED_BYTES.get(device.type, _GATHERED_BYTES_ELSEWHERE)
        self.gathered_blocks = max(1, limit // self.store[0, 0].nbytes)

    def view(self, spans: Sequence[Span], kernels: Kernels) -> "CacheView":
        """For a pass over these spans. Sorted by size and then by stop, they form few groups."""
        self.clear_new_blocks(spans)
        positions = [position for span in spans for position in range(span.start, span.stop)]
        slots = [slot for span in spans for slot in span.slots()]
        groups, first = [], 0
        for members in self._grouped(spans, kernels):
            tokens = slice(first, first := first + len(members) * members[0].size)
            groups.append(Group(tokens, len(members), self._table(members, kernels)))
        both = self._on_device([positions, slots])
        return CacheView(self, both[0], both[1], groups)

    def clear_new_blocks(self, spans: Sequence[Span]) -> None:
        """The unwritten end of a block is masked, which works only on finite numbers."""
        begun = [
            span.blocks[span.stop // BLOCK]
            for span in spans
            if span.start <= span.stop // BLOCK * BLOCK < span.stop
        ]
        if begun:
            self.store.index_fill_(1, self._on_device(begun), 0)

    def _grouped(self, spans: Sequence[Span], kernels: Kernels) -> Iterator[list[Span]]:
        for _, alike in itertools.groupby(spans, lambda span: (span.size, _is_first(span))):
            members: list[Span] = []
            for span in alike:
                is_gathered = not (_is_first(span) or _is_read_in_place(span.size, kernels))
                blocks = (len(members) + 1) * blocks_for(span.stop)
                if members and is_gathered and blocks > self.gathered_blocks:
                    yield members
                    members = []
                members.append(span)
            yield members

    def _table(self, spans: list[Span], kernels: Kernels) -> Tensor | slice | None:
        if _is_first(span := spans[0]):
            return None
        width = max(blocks_for(span.stop) for span in spans)
        table, first = [span.table(width) for span in spans], span.blocks[0]
        if table == [list(range(first, first + width))] and not _is_read_in_place(
            span.size, kernels
        ):
            return slice(first * BLOCK, first * BLOCK + span.stop)
        return self._on_device(table)

    def _on_device(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self.store.device)


def _is_first(span: Span) -> bool:
    return span.start == 0 and span.size > 1


def _is_read_in_place(queries: int, kernels: Kernels) -> bool:
    return queries == 1 and kernels.paged_attention == "triton"


class CacheView:
    """What one forward pass knows of the cache. It is the model's `kv_cache`."""

    def __init__(
        self, cache: KVCache, positions: Tensor, slots: Tensor, groups: list[Group]
    ) -> None:
        self.positions, self._cache, self._slots, self._groups = positions, cache, slots, groups
        self._masks: dict[tuple[int, int | None], Tensor | None] = {}  # The layers share them.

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
        """The inputs and the result are [1, tokens, heads, head_width]."""
        store = self._cache.layers[layer]
        # All is written before any is read, so a span may use blocks that another is filling.
        store.flatten(0, 1).index_copy_(0, self._slots, torch.cat((k, v), dim=2)[0])
        results = []
        for group in self._groups:
            queries = _rows_of(q, group)
            if group.table is None:
                context = AttentionContext(self.positions, window=window)
                keys, values = _rows_of(k, group), _rows_of(v, group)
                result = attend(queries, keys, values, context, kernels, scale=scale)
            elif isinstance(group.table, Tensor) and _is_read_in_place(queries.shape[1], kernels):
                from mindtrain.kernels.triton.paged import decode

                places = self.positions[group.tokens]
                result = decode(queries[:, 0], store, group.table, places, scale, window)
            else:
                result = self._attend_gathered(queries, store, group, scale, window)
            results.append(result.reshape(1, -1, *q.shape[2:]))
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def _attend_gathered(
        self, q: Tensor, store: Tensor, group: Group, scale: float, window: int | None
    ) -> Tensor:
        if isinstance(group.table, Tensor):
            both = store.index_select(0, group.table.flatten()).view(len(q), -1, *store.shape[2:])
        else:
            both = store.flatten(0, 1)[None, group.table]
        k, v = both.transpose(1, 2).chunk(2, dim=1)  # each [rows, kv_heads, keys, head_width]
        if (key := (group.tokens.start, window)) not in self._masks:
            self._masks[key] = self._mask(group, k.shape[2], window, q.dtype)
        if q.shape[1] == 1:  # The heads that share a key then stand in for its queries.
            return _masked_attention(
                q[:, 0].unflatten(1, (k.shape[1], -1)), k, v, self._masks[key], scale
            )
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[1], dim=1) for x in (k, v))
        return _masked_attention(q.transpose(1, 2), k, v, self._masks[key], scale).transpose(1, 2)

    def _mask(
        self, group: Group, keys: int, window: int | None, dtype: torch.dtype
    ) -> Tensor | None:
        """Returns [rows, 1, queries, keys], to be added to the scores."""
        queries = self.positions[group.tokens].view(group.rows, 1, -1, 1)
        if isinstance(group.table, slice) and queries.numel() == 1 and keys <= (window or keys):
            return None
        places = torch.arange(keys, device=queries.device)
        is_hidden = places > queries
        if window:
            is_hidden |= places <= queries - window
        return torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)


def _rows_of(x: Tensor, group: Group) -> Tensor:
    return x[0, group.tokens].unflatten(0, (group.rows, -1))


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    with sdpa_kernel(_MASKED_BACKENDS):
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
