"""The update of `kernels/adamw.py` in one launch, and skipped on the device when it must be.

In torch's operators it takes over a hundred launches, and the host must know whether to skip.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mindtrain.kernels.adamw import BLOCK, Coded, Moment, Step
from mindtrain.kernels.rounding import Noise
from mindtrain.kernels.triton.rounding import draw, rounded

_BLOCKS_PER_PROGRAM = 4


def update(
    weight: Tensor, grad: Tensor, first: Moment, second: Moment, step: Step, noise: Noise | None
) -> None:
    """All tensors are flat, and both moments are of one kind."""
    is_quantized = isinstance(first, Coded)
    moments = [
        part
        for m in (first, second)
        for part in ((m.codes, m.scales, m.book.levels) if isinstance(m, Coded) else [m] * 3)
    ]
    positions = noise.positions if noise and isinstance(noise.positions, Tensor) else None
    _update[(triton.cdiv(len(weight), BLOCK * _BLOCKS_PER_PROGRAM),)](
        *(weight, grad, *moments, step.skip, step.corrections, len(weight)),
        *map(float, (step.lr, step.weight_decay, 1 - step.beta1, 1 - step.beta2, step.eps)),
        *(weight if positions is None else positions, noise.offset if noise else 0),
        IS_QUANTIZED=is_quantized,
        ROUNDS_WEIGHTS=noise is not None,
        ROUNDS_MOMENTS=moments[0].dtype == torch.bfloat16,
        HAS_POSITIONS=positions is not None,
        BLOCK=BLOCK,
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
    draws: tl.tensor,
    IS_QUANTIZED: tl.constexpr,
    ROUNDS: tl.constexpr,
    LOWEST_CODE: tl.constexpr,
) -> tl.tensor:
    """Moves a moment toward `target` and stores it. Returns it as it was before rounding."""
    moment = tl.load(stored, inside, other=0)
    if IS_QUANTIZED:
        moment = tl.load(levels + moment.to(tl.int32)) * tl.load(scales, has_block, other=0.0)
    moment = moment.to(tl.float32)
    moment += (target - moment) * rate
    if IS_QUANTIZED:
        scale = tl.maximum(tl.max(tl.abs(moment), 1, keep_dims=True), 1e-12)
        tl.debug_barrier()  # every thread must have read the old scale
        tl.store(scales, scale, has_block)
        code = tl.maximum(_nearest_code(moment / scale, levels), LOWEST_CODE)
        tl.store(stored, code.to(tl.uint8), inside)
    elif ROUNDS:
        tl.store(stored, rounded(moment, draws), inside)
    else:
        tl.store(stored, moment, inside)
    return moment


@triton.jit(do_not_specialize=["offset"])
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
    positions: tl.tensor,
    offset: tl.tensor,
    IS_QUANTIZED: tl.constexpr,
    ROUNDS_WEIGHTS: tl.constexpr,
    ROUNDS_MOMENTS: tl.constexpr,
    HAS_POSITIONS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    if tl.load(skip) == 0:
        block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
        at = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        has_block, inside = block * BLOCK < count, at < count
        weight = tl.load(weights + at, inside).to(tl.float32)
        grad = tl.load(grads + at, inside, other=0.0).to(tl.float32)
        draws = draw(tl.load(positions + at, inside) if HAS_POSITIONS else at, offset)
        mean = _advance(
            first + at, first_scales + block, first_levels, has_block, inside,
            grad, first_rate, draws, IS_QUANTIZED, ROUNDS_MOMENTS, LOWEST_CODE=0,
        )  # fmt: skip
        # Code 0 is zero here, and the next update would divide by it.
        square = _advance(
            second + at, second_scales + block, second_levels, has_block, inside,
            grad * grad, second_rate, draws, IS_QUANTIZED, ROUNDS_MOMENTS, LOWEST_CODE=1,
        )  # fmt: skip
        mean /= tl.load(corrections)
        spread = tl.sqrt(square / tl.load(corrections + 1)) + eps
        weight -= lr * (mean / spread + weight_decay * weight)
        tl.store(weights + at, rounded(weight, draws) if ROUNDS_WEIGHTS else weight, inside)
