"""Attention over a KV cache in blocks, so that sequences can share it and their prefixes.

A forward pass takes one row of tokens: a span of each sequence, end to end. Neighbouring spans of
one length form a group, which is attended to in one call. The reference gathers a group's blocks
and masks the rest. For spans of one token, `bags.py` and `triton/paged.py` read them in place.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindtrain.kernels.attention import AttentionContext, attend
from mindtrain.kernels.bags import BagAttention
from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.upload import upload

BLOCK = 16  # tokens
GATHERED_BYTES = 2**27  # of the keys and values that the reference copies together at a time
LONG_SPAN_DIVISOR = 16  # Spans of several tokens take less: each query head gets a copy.
_MASKED_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each length


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


def usual_pass_tokens(device_type: str) -> int:
    return 512 if device_type == "cpu" else 2048


class Span(NamedTuple):
    """The positions [start, stop) of a sequence, whose keys and values lie in `blocks`."""

    blocks: Sequence[int]
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def table(self, width: int) -> list[int]:
        """It is padded with its own first block. Masking would not hide another's NaN."""
        used = blocks_for(self.stop)
        return [*self.blocks[:used], *[self.blocks[0]] * (width - used)]


class Group(NamedTuple):
    tokens: slice  # of the pass
    rows: int
    table: Tensor | None  # [rows, blocks]; None if the spans start at 0, and so need no cache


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
        self.store = torch.empty(
            layers, blocks, 2, kv_heads, BLOCK * width, dtype=dtype, device=device
        )
        # Both are seen as [blocks, tokens, kv_heads, width]. In memory, a feature of a block's keys
        # is one row, so that its tokens' scores are computed side by side.
        keys = self.store[:, :, 0].unflatten(-1, (width, BLOCK)).permute(0, 1, 4, 2, 3)
        values = self.store[:, :, 1].unflatten(-1, (BLOCK, width)).transpose(2, 3)
        self.layers = list(zip(self.store, keys, values, strict=True))
        self.gathered_blocks = max(1, GATHERED_BYTES // self.store[0, 0].nbytes)

    def view(self, spans: Sequence[Span], kernels: Kernels) -> "CacheView":
        """For a pass over these spans. Sorted by size and then by stop, they form few groups."""
        self.clear_new_blocks(spans)
        positions = [position for span in spans for position in range(span.start, span.stop)]
        blocks = [span.blocks[p // BLOCK] for span in spans for p in range(span.start, span.stop)]
        groups, first = [], 0
        for members in self._grouped(spans, kernels):
            tokens = slice(first, first := first + len(members) * members[0].size)
            width = max(blocks_for(span.stop) for span in members)
            table = (
                None
                if _is_first(members[0])
                else self._on_device([span.table(width) for span in members])
            )
            groups.append(Group(tokens, len(members), table))
        both = self._on_device([positions, blocks])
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
        for (size, is_first), alike in itertools.groupby(spans, lambda s: (s.size, _is_first(s))):
            is_gathered = not is_first and _kernel(size, kernels) == REFERENCE
            most = self.gathered_blocks // (1 if size == 1 else LONG_SPAN_DIVISOR)
            members = list[Span]()
            for span in alike:
                blocks = (len(members) + 1) * blocks_for(span.stop)
                if members and is_gathered and blocks > most:
                    yield members
                    members = []
                members.append(span)
            yield members

    def _on_device(self, values: Sequence[object]) -> Tensor:
        return upload(values, self.store.device)


def _is_first(span: Span) -> bool:
    return span.start == 0 and span.size > 1


def _kernel(queries: int, kernels: Kernels) -> str:
    return (queries == 1 and kernels.paged_attention) or REFERENCE


class CacheView:
    """What one forward pass knows of the cache. It is the model's `kv_cache`."""

    def __init__(
        self, cache: KVCache, positions: Tensor, blocks: Tensor, groups: list[Group]
    ) -> None:
        """`positions` and `blocks` have each token's."""
        self.positions, self._cache, self._groups = positions, cache, groups
        self._places = blocks, positions % BLOCK
        self._shared: dict[tuple[int, int | None], Any] = {}  # by all layers with the same window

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
        store, keys, values = self._cache.layers[layer]
        # All is written before any is read, so a span may use blocks that another is filling.
        keys.index_put_(self._places, k[0])
        values.index_put_(self._places, v[0])
        results = []
        for group in self._groups:
            queries, table = _rows_of(q, group), group.table
            kernel, key = _kernel(queries.shape[1], kernels), (group.tokens.start, window)
            if table is None:
                context = AttentionContext(self.positions, window=window)
                result = attend(
                    queries, _rows_of(k, group), _rows_of(v, group), context, kernels, scale=scale
                )
            elif kernel == "triton":
                from mindtrain.kernels.triton.paged import decode

                result = decode(
                    queries[:, 0], store, table, self.positions[group.tokens], scale, window
                )
            elif kernel == "bags":
                if key not in self._shared:
                    is_visible = self._visible(group, table, window).flatten(1)
                    self._shared[key] = BagAttention(table, is_visible, q.shape[2], *k.shape[2:])
                result = self._shared[key](queries[:, 0], store, scale)
            else:
                if key not in self._shared:
                    self._shared[key] = self._visible(group, table, window).to(q.dtype).log()
                result = _attend_gathered(queries, keys, values, table, self._shared[key], scale)
            results.append(result.reshape(1, -1, *q.shape[2:]))
        return results[0] if len(results) == 1 else torch.cat(results, dim=1)

    def _visible(self, group: Group, table: Tensor, window: int | None) -> Tensor:
        """Returns [rows, 1, queries, keys]."""
        queries = self.positions[group.tokens].view(group.rows, 1, -1, 1)
        keys = torch.arange(table.shape[1] * BLOCK, device=table.device)
        return (keys <= queries) & (keys > queries - window) if window else keys <= queries


def _rows_of(x: Tensor, group: Group) -> Tensor:
    return x[0, group.tokens].view(group.rows, -1, *x.shape[2:])


def _attend_gathered(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """q is [rows, queries, heads, head_width], and the result has its order. The mask is added."""
    k, v = (x[table].contiguous().flatten(1, 2).transpose(1, 2) for x in (keys, values))
    (rows, count, _, width), kv_heads = q.shape, k.shape[1]
    if count == 1:  # The heads that share a key go in as its queries, which spares the copies.
        q = q.view(rows, kv_heads, -1, width)
    else:
        q = q.transpose(1, 2)
        k, v = (x.repeat_interleave(q.shape[1] // kv_heads, dim=1) for x in (k, v))
    with sdpa_kernel(_MASKED_BACKENDS) if q.is_cuda else nullcontext():
        result = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    return result if count == 1 else result.transpose(1, 2)
