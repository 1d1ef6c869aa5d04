"""The losses of a chunk of logits and their gradient in one launch, with no copy in fp32."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 4096, 8


def cross_entropy(
    logits: Tensor, targets: Tensor, scales: Tensor, losses: Tensor, grad: Tensor | None
) -> None:
    """Fills `losses`, and `grad` if there is one."""
    tokens, vocabulary = logits.shape
    _cross_entropy[(tokens,)](
        *(logits.contiguous(), targets.contiguous(), scales.contiguous(), losses, grad),
        VOCABULARY=vocabulary,
        BLOCK=min(_BLOCK, triton.next_power_of_2(vocabulary)),
        num_warps=_WARPS,
    )


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    scales: tl.tensor,
    losses: tl.tensor,
    grad: tl.tensor | None,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * VOCABULARY
    # The first maximum is finite, so that a block of minus infinities gives no NaN.
    most, total = tl.full((), -3e38, tl.float32), tl.full((), 0.0, tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(logits + at, at < VOCABULARY, other=float("-inf")).to(tl.float32)
        new_most = tl.maximum(most, tl.max(x))
        total = total * tl.exp(most - new_most) + tl.sum(tl.exp(x - new_most))
        most = new_most
    target, scale = tl.maximum(tl.load(targets + token), 0), tl.load(scales + token)
    wanted = tl.load(logits + target, target < VOCABULARY, other=float("nan")).to(tl.float32)
    tl.store(losses + token, tl.where(scale != 0, (most - wanted + tl.log(total)) * scale, 0.0))
    if grad is not None:
        share = scale / total
        for start in range(0, VOCABULARY, BLOCK):
            at = start + tl.arange(0, BLOCK)
            x = tl.load(logits + at, at < VOCABULARY).to(tl.float32)
            values = tl.exp(x - most) * share - tl.where(at == target.to(tl.int32), scale, 0.0)
            tl.store(grad + token * VOCABULARY + at, values, at < VOCABULARY)
