"""One new token's attention over its sequence's blocks, which are read where they lie.

The lengths are read on the device, so one CUDA graph serves sequences of any length.
"""

import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_PRODUCT = 16  # tl.dot takes no smaller side.
_TILE_BYTES = 2**14  # of keys, and as much of values. A 3090 has 99 KiB of shared memory.


def decode(
    q: Tensor, store: Tensor, table: Tensor, positions: Tensor, scale: float, window: int | None
) -> Tensor:
    """q: [rows, heads, width]; table: [rows, blocks]; `store` is one layer of a KVCache."""
    (rows, heads, width), kv_heads = q.shape, store.shape[2]
    out, group = q.new_empty(q.shape), heads // kv_heads
    tile_width = max(_SMALLEST_PRODUCT, triton.next_power_of_2(width))
    _decode[(rows, kv_heads)](
        *(q, store, table, positions, out, scale, q.stride(0), q.stride(1), table.stride(0)),
        WINDOW=window or 0,
        BLOCK=store.shape[3] // width,
        KV_HEADS=kv_heads,
        GROUP=group,
        WIDTH=width,
        TILE_HEADS=max(_SMALLEST_PRODUCT, triton.next_power_of_2(group)),
        TILE_KEYS=min(64, max(_SMALLEST_PRODUCT, _TILE_BYTES // (tile_width * q.itemsize))),
        TILE_WIDTH=tile_width,
        num_stages=2,
    )
    return out


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["table", "positions"]
)
def _decode(
    q: tl.tensor,
    store: tl.tensor,
    table: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    table_stride: tl.tensor,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0), tl.program_id(1)
    member, feature = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE_WIDTH)[None, :]
    head, is_query = kv_head * GROUP + member, (member < GROUP) & (feature < WIDTH)
    query = tl.load(q + row * row_stride + head * head_stride + feature, is_query, other=0.0)
    stop = tl.load(positions + row).to(tl.int32) + 1
    start = tl.maximum(stop - WINDOW, 0) if WINDOW else 0

    # The softmax is taken a tile at a time, and earlier tiles are rescaled as its maximum grows.
    largest = tl.full((TILE_HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((TILE_HEADS,), tl.float32)
    result = tl.zeros((TILE_HEADS, TILE_WIDTH), tl.float32)
    for first in range(start, stop, TILE_KEYS):
        place = first + tl.arange(0, TILE_KEYS)
        block = tl.load(table + row * table_stride + place // BLOCK, place < stop, other=0)
        keys_at = store + (block[:, None] * 2 * KV_HEADS + kv_head) * BLOCK * WIDTH
        values_at, token = keys_at + KV_HEADS * BLOCK * WIDTH, place[:, None] % BLOCK
        is_key = (place < stop)[:, None] & (feature < WIDTH)
        keys = tl.load(keys_at + feature * BLOCK + token, is_key, other=0.0)
        values = tl.load(values_at + token * WIDTH + feature, is_key, other=0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where((place < stop)[None, :], scores, float("-inf"))
        now = tl.maximum(largest, tl.max(scores, axis=1))
        weights, fading = tl.exp(scores - now[:, None]), tl.exp(largest - now)
        total = total * fading + tl.sum(weights, axis=1)
        added = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        result = result * fading[:, None] + added
        largest = now
    out += (row * KV_HEADS * GROUP + head) * WIDTH + feature
    tl.store(out, result / total[:, None], is_query)
