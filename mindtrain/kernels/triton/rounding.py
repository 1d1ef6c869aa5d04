"""The stochastic rounding of `kernels/rounding.py`, bit for bit, with no temporaries."""

import triton
import triton.language as tl
from torch import Tensor

from mindtrain.kernels.rounding import MULTIPLIERS, Noise

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)
_BLOCK = 1024


def add(total: Tensor, addend: Tensor, noise: Noise) -> None:
    """Both are flat."""
    _add[(triton.cdiv(len(total), _BLOCK),)](total, addend, len(total), noise.offset, BLOCK=_BLOCK)


@triton.jit
def draw(positions: tl.tensor, offset: tl.tensor) -> tl.tensor:
    x = tl.add(positions.to(tl.int32), offset, sanitize_overflow=False)
    x = tl.mul(x, _FIRST, sanitize_overflow=False)
    return (tl.mul(x ^ (x >> 16), _SECOND, sanitize_overflow=False) >> 16) & 0xFFFF


@triton.jit
def rounded(values: tl.tensor, draws: tl.tensor) -> tl.tensor:
    bits = tl.add(values.to(tl.int32, bitcast=True), draws, sanitize_overflow=False)
    return tl.where(values == values, (bits & -65536).to(tl.float32, bitcast=True), values)


@triton.jit(do_not_specialize=["offset"])
def _add(
    total: tl.tensor, addend: tl.tensor, count: tl.tensor, offset: tl.tensor, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    exact = tl.load(total + at, inside).to(tl.float32) + tl.load(addend + at, inside).to(tl.float32)
    tl.store(total + at, rounded(exact, draw(at, offset)), inside)
