"""One new token's attention on a CPU, as two `embedding_bag`s, which read the cache where it lies.

That operator sums weighted rows of a table. A block's scores are the sum of its keys' feature rows,
weighted by the query. The result is the sum of the values, weighted by the softmax of those scores.
Copying the blocks together for torch's attention takes almost twice as long.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


class BagAttention:
    """Holds the indices of one pass, which all layers share."""

    def __init__(
        self, table: Tensor, is_visible: Tensor, heads: int, kv_heads: int, width: int
    ) -> None:
        """table: [rows, blocks]; is_visible: [rows, blocks * tokens of a block]."""
        rows, blocks = table.shape
        self._tokens = tokens = is_visible.shape[1] // blocks
        # In this order, the threads get equal shares of long and short rows.
        self._shape = shape = (kv_heads, rows, heads // kv_heads, blocks, tokens)
        self._is_hidden = ~is_visible[:, None]
        is_seen = is_visible.view(rows, 1, blocks, tokens).expand(shape)
        is_read = is_seen.any(dim=-1)
        # Each numbers a [width, tokens] matrix of keys. The values' comes `kv_heads` later.
        matrices = table[:, None] * 2 * kv_heads + torch.arange(kv_heads).view(-1, 1, 1, 1)
        queries = torch.arange(rows * heads).view(rows, kv_heads, -1, 1).transpose(0, 1)
        self._queries = queries.masked_select(is_read)
        self._keys = (
            matrices.masked_select(is_read)[:, None] * width + torch.arange(width)
        ).flatten()
        self._key_starts = _starts(is_read * width)
        self._seen = is_seen.flatten().nonzero()[:, 0]
        values = (matrices[..., None] + kv_heads) * tokens + torch.arange(tokens)
        self._values, self._value_starts = (
            values.masked_select(is_seen),
            _starts(is_seen.sum(dim=(3, 4))),
        )

    def __call__(self, q: Tensor, store: Tensor, scale: float) -> Tensor:
        """q and the result are [rows, heads, head_width]. `store` is one layer's cache."""
        width, shape = q.shape[-1], self._shape[:3]
        weights = (q * scale).reshape(-1, width).index_select(0, self._queries)
        scores = _sum(store.view(-1, self._tokens), self._keys, self._key_starts, weights.view(-1))
        shares = scores.view(*shape, -1).masked_fill_(self._is_hidden, -torch.inf).softmax(dim=-1)
        weights = shares.view(-1).index_select(0, self._seen)
        result = _sum(store.view(-1, width), self._values, self._value_starts, weights)
        return result.view(*shape, width).transpose(0, 1).reshape(q.shape)


def _starts(sizes: Tensor) -> Tensor:
    return F.pad(sizes.flatten().cumsum(dim=0), (1, 0))


def _sum(table: Tensor, rows: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(
        rows, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
