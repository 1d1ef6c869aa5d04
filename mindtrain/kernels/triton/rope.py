"""RoPE in one launch, where plain torch takes nine and makes fp32 temporaries."""

import triton
import triton.language as tl
from torch import Tensor

_PAIRS_PER_PROGRAM = 1024


def rotate(x: Tensor, table: Tensor, backwards: bool) -> Tensor:
    rows, length, heads, width = x.shape
    out, pairs = x.new_empty(x.shape), width // 2
    cos, sin = table.contiguous().view(2, -1, pairs)  # The table covers one row, or all rows.
    block_pairs = triton.next_power_of_2(pairs)
    block_heads = max(1, _PAIRS_PER_PROGRAM // block_pairs)
    count = rows * length * heads
    _rotate[(triton.cdiv(count, block_heads),)](
        *(x, cos, sin, out, count, length, len(cos), *x.stride()),
        SIGN=-1.0 if backwards else 1.0,
        HEADS=heads,
        PAIRS=pairs,
        BLOCK_HEADS=block_heads,
        BLOCK_PAIRS=block_pairs,
    )
    return out


# The sizes change with every prompt, and must not cause a new compilation.
@triton.jit(do_not_specialize=["count", "length", "table_length"])
def _rotate(
    x: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    table_length: tl.tensor,
    row_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    feature_stride: tl.tensor,
    SIGN: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    # `head` counts over all heads of all tokens.
    head = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    token, inside = head // HEADS, (head < count) & (pair < PAIRS)
    angle = token % table_length * PAIRS + pair
    cos, sin = tl.load(cosines + angle, inside), SIGN * tl.load(sines + angle, inside)
    x += token // length * row_stride + token % length * token_stride + head % HEADS * head_stride
    first = tl.load(x + pair * feature_stride, inside).to(tl.float32)
    second = tl.load(x + (pair + PAIRS) * feature_stride, inside).to(tl.float32)
    out += head * 2 * PAIRS + pair
    tl.store(out, first * cos - second * sin, inside)
    tl.store(out + PAIRS, second * cos + first * sin, inside)
