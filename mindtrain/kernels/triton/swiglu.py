"""SwiGLU and its gradient, each in one launch."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def swiglu(x: Tensor, grad: Tensor | None, out: Tensor) -> None:
    """Fills `out` with the result, or with x's gradient if the result's is given."""
    width, count = x.shape[-1] // 2, x.numel() // 2
    _swiglu[(triton.cdiv(count, _BLOCK),)](
        *(x.contiguous(), None if grad is None else grad.contiguous(), out, count // width),
        WIDTH=width,
        BLOCK=_BLOCK,
    )


@triton.jit(do_not_specialize=["tokens"])  # They change with every prompt.
def _swiglu(
    x: tl.tensor,
    grad: tl.tensor | None,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < tokens.to(tl.int64) * WIDTH
    in_gate = at // WIDTH * (2 * WIDTH) + at % WIDTH
    gate = tl.load(x + in_gate, inside).to(tl.float32)
    up = tl.load(x + in_gate + WIDTH, inside).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if grad is None:
        tl.store(out + at, gate * sigmoid * up, inside)
    else:
        part = tl.load(grad + at, inside).to(tl.float32) * sigmoid
        tl.store(out + in_gate, part * up * (1 + gate * (1 - sigmoid)), inside)
        tl.store(out + in_gate + WIDTH, part * gate, inside)
