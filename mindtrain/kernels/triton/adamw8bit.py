"""torchao's 8-bit AdamW update in one launch, and skipped on the device when it must be.

torchao's own takes over a hundred launches a tensor unless it is compiled, once for each size,
and cannot skip a step without the host's knowledge.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

_BLOCKS_PER_PROGRAM = 4


class Step(NamedTuple):
    skip: Tensor  # This device scalar is not zero when the step must change nothing.
    corrections: Tensor  # This device tensor holds 1 - beta ** step for each moment.
    lr: float
    weight_decay: float
    beta1: float
    beta2: float
    eps: float


def update(weight: Tensor, grad: Tensor, first: Any, second: Any, step: Step, block: int) -> None:
    """All tensors are flat. The moments are both torchao's OptimState8bit, or both in fp32."""
    is_quantized = hasattr(first, "codes")
    moments = [
        part
        for moment in (first, second)
        for part in ((moment.codes, moment.scale, moment.qmap) if is_quantized else [moment] * 3)
    ]
    _update[(triton.cdiv(len(weight), block * _BLOCKS_PER_PROGRAM),)](
        *(weight, grad, *moments, step.skip, step.corrections, len(weight)),
        *map(float, (step.lr, step.weight_decay, 1 - step.beta1, 1 - step.beta2, step.eps)),
        IS_QUANTIZED=is_quantized,
        BLOCK=block,
        BLOCKS=_BLOCKS_PER_PROGRAM,
    )


@triton.jit
def _nearest_code(unit: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """A binary search among the 256 ascending levels."""
    code = tl.zeros(unit.shape, tl.int32)
    for bit in tl.static_range(8):
        higher = code + (128 >> bit)
        code = tl.where(unit >= tl.load(levels + higher), higher, code)
    above = tl.minimum(code + 1, 255)
    low, high = tl.load(levels + code), tl.load(levels + above)
    return tl.where(unit - low >= (high - low) * 0.5, above, code)


@triton.jit
def _advance(
    stored: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    has_block: tl.tensor,
    inside: tl.tensor,
    target: tl.tensor,
    rate: tl.tensor,
    IS_QUANTIZED: tl.constexpr,
    LOWEST_CODE: tl.constexpr,
) -> tl.tensor:
    """Moves a moment toward `target` and stores it. Returns it as it was before rounding."""
    moment = tl.load(stored, inside, other=0)
    if IS_QUANTIZED:
        moment = tl.load(levels + moment.to(tl.int32)) * tl.load(scales, has_block, other=0.0)
    moment += (target - moment) * rate
    if IS_QUANTIZED:
        scale = tl.maximum(tl.max(tl.abs(moment), 1, keep_dims=True), 1e-12)
        tl.debug_barrier()  # every thread must have read the old scale
        tl.store(scales, scale, has_block)
        code = tl.maximum(_nearest_code(moment / scale, levels), LOWEST_CODE)
        tl.store(stored, code.to(tl.uint8), inside)
    else:
        tl.store(stored, moment, inside)
    return moment


@triton.jit
def _update(
    weights: tl.tensor,
    grads: tl.tensor,
    first: tl.tensor,
    first_scales: tl.tensor,
    first_levels: tl.tensor,
    second: tl.tensor,
    second_scales: tl.tensor,
    second_levels: tl.tensor,
    skip: tl.tensor,
    corrections: tl.tensor,
    count: tl.tensor,
    lr: tl.tensor,
    weight_decay: tl.tensor,
    first_rate: tl.tensor,
    second_rate: tl.tensor,
    eps: tl.tensor,
    IS_QUANTIZED: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    if tl.load(skip) == 0:
        block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        has_block, inside = block * BLOCK < count, at < count
        weight, grad = tl.load(weights + at, inside), tl.load(grads + at, inside, other=0.0)
        mean = _advance(
            first + at, first_scales + block, first_levels, has_block, inside,
            grad, first_rate, IS_QUANTIZED, LOWEST_CODE=0,
        )  # fmt: skip
        # Code 0 is zero here, and the next update would divide by it.
        square = _advance(
            second + at, second_scales + block, second_levels, has_block, inside,
            grad * grad, second_rate, IS_QUANTIZED, LOWEST_CODE=1,
        )  # fmt: skip
        mean /= tl.load(corrections)
        spread = tl.sqrt(square / tl.load(corrections + 1)) + eps
        tl.store(weights + at, weight - lr * weight_decay * weight - lr * mean / spread, inside)
