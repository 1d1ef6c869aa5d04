"""One new token's attention over its sequence's blocks, which are read where they lie.

The lengths are read on the device, so one CUDA graph serves sequences of any length. A few
sequences would leave most of the card idle, so their keys are then split among several programs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_PRODUCT = 16  # tl.dot takes no smaller side.
_TILE_BYTES = 2**14  # of keys, and as much of values. A 3090 has 99 KiB of shared memory.
_ENOUGH_PROGRAMS, _MOST_PARTS, _SHORTEST_PART = 512, 32, 64  # The last counts keys.


def decode(
    q: Tensor, store: Tensor, table: Tensor, positions: Tensor, scale: float, window: int | None
) -> Tensor:
    """q: [rows, heads, width]; table: [rows, blocks]; `store` is one layer of a KVCache."""
    (rows, heads, width), kv_heads = q.shape, store.shape[2]
    out, group = q.new_empty(q.shape), heads // kv_heads
    tile_width = max(_SMALLEST_PRODUCT, triton.next_power_of_2(width))
    block = store.shape[3] // width
    keys = min(table.shape[1] * block, window or table.shape[1] * block)
    parts = max(1, min(_MOST_PARTS, keys // _SHORTEST_PART, _ENOUGH_PROGRAMS // (rows * kv_heads)))
    results, log_totals = out, None
    if parts > 1:
        results = q.new_empty((rows, heads, parts, width), dtype=torch.float32)
        log_totals = results.new_empty((rows, heads, parts))
    _decode[(rows, kv_heads, parts)](
        *(q, store, table, positions, results, log_totals, scale),
        *(q.stride(0), q.stride(1), table.stride(0)),
        WINDOW=window or 0,
        BLOCK=block,
        KV_HEADS=kv_heads,
        GROUP=group,
        WIDTH=width,
        TILE_HEADS=max(_SMALLEST_PRODUCT, triton.next_power_of_2(group)),
        TILE_KEYS=min(64, max(_SMALLEST_PRODUCT, _TILE_BYTES // (tile_width * q.itemsize))),
        TILE_WIDTH=tile_width,
        num_stages=2,
    )
    if parts > 1:
        _merge[(rows * heads,)](
            results, log_totals, out, parts, width, TILE_PARTS=_MOST_PARTS, TILE_WIDTH=tile_width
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
    log_totals: tl.tensor | None,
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
    part, parts = tl.program_id(2), tl.num_programs(2)
    share = tl.cdiv(stop - start, parts * TILE_KEYS) * TILE_KEYS
    start += part * share
    stop = tl.minimum(stop, start + share)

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
    total = tl.maximum(total, 1.0)  # Only a part without keys has less.
    at = (row * KV_HEADS * GROUP + head) * parts + part
    tl.store(out + at * WIDTH + feature, result / total[:, None], is_query)
    if log_totals is not None:
        tl.store(log_totals + at, (largest + tl.log(total))[:, None], member < GROUP)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    results: tl.tensor,
    log_totals: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    WIDTH: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_WIDTH: tl.constexpr,
) -> None:
    """Weights the results of one head's parts by their shares of the softmax."""
    head, part, feature = tl.program_id(0), tl.arange(0, TILE_PARTS), tl.arange(0, TILE_WIDTH)
    place, is_part, is_feature = head * parts + part, part < parts, feature < WIDTH
    logs = tl.load(log_totals + place, is_part, other=float("-inf"))
    weights = tl.exp(logs - tl.max(logs))
    results += place[:, None] * WIDTH + feature[None, :]
    values = tl.load(results, is_part[:, None] & is_feature[None, :], other=0.0)
    merged = tl.sum(values * weights[:, None], axis=0) / tl.sum(weights)
    tl.store(out + head * WIDTH + feature, merged, is_feature)
