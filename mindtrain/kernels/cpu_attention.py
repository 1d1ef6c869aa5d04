"""Causal attention on a CPU: torch's flash forward, and a backward of batched matrix products.

torch's own backward multiplies tiles too small for a CPU, and in bf16 took up to 45% of a step.
This one takes a block of queries at a time, so its memory is linear in length too.
"""

from typing import Any

import torch
from torch import Tensor

_QUERIES = 64
_LEAST_EXPONENT = -50.0  # This is as good as zero, and an underflow takes a very slow path.
_SCORES = 2**20  # This many are computed at a time, so that they stay in the cache.


class CausalAttention(torch.autograd.Function):
    """The inputs are [rows, heads, length, head_width]. Keys and values may have fewer heads."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        out, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q, k, v, 0.0, True, scale=scale
        )
        ctx.scale = scale
        ctx.save_for_backward(q, k, v, out, log_sums)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(grad, *ctx.saved_tensors, ctx.scale), None


@torch.library.custom_op("mindtrain::attention_gradients", mutates_args=())
def _gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_gradients(grad, q, k, v, out, log_sums, scale)
    count = _rows_at_a_time(q)
    inputs = (grad, q, k, v, out, log_sums[..., None])
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(q), count):
            rows = slice(start, start + count)
            parts = _gradients_of_rows(scale, *(_by_kv_head(x[rows], k.shape[1]) for x in inputs))
            for result, part in zip(results, parts, strict=True):
                target = result[rows].unflatten(1, (k.shape[1], -1)).transpose(2, 3)
                target.copy_(part.view(target.shape))
    return results


@_gradients.register_fake
def _empty_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    def like(x: Tensor) -> Tensor:  # It is laid out as the projection's output is.
        return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)

    return like(q), like(k), like(v)


def _rows_at_a_time(q: Tensor) -> int:
    return min(len(q), max(1, _SCORES // (q.shape[1] * _QUERIES * q.shape[2])))


def workspace_bytes(q: Tensor, k: Tensor) -> int:
    """Estimates what the backward pass holds beside its inputs and results, for the planner."""
    scores = q.shape[1] * min(_QUERIES, q.shape[2]) * q.shape[2]
    return 4 * _rows_at_a_time(q) * (4 * (q.numel() + k.numel()) // len(q) + 3 * scores)


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    """Returns fp32 [rows × kv_heads, length × group, width], so that a block is one matrix."""
    grouped = x.unflatten(1, (kv_heads, -1)).transpose(2, 3)
    return grouped.float().flatten(0, 1).flatten(1, 2).contiguous()


def _gradients_of_rows(
    scale: float, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    length, group = k.shape[1], q.shape[1] // k.shape[1]
    grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    expected = (grad * out).sum(dim=2, keepdim=True)
    future = torch.ones(_QUERIES, _QUERIES, dtype=torch.bool).triu(1).repeat_interleave(group, 0)
    for start in range(0, length, _QUERIES):
        stop = min(start + _QUERIES, length)
        queries, size = slice(start * group, stop * group), stop - start
        weights = torch.baddbmm(
            log_sums[:, queries], q[:, queries], k[:, :stop].mT, beta=-1, alpha=scale
        )
        weights.clamp_(min=_LEAST_EXPONENT).exp_()[:, :, start:].masked_fill_(
            future[: size * group, :size], 0
        )
        grad_v[:, :stop] += weights.mT @ grad[:, queries]
        grad_scores = (grad[:, queries] @ v[:, :stop].mT).sub_(expected[:, queries]).mul_(weights)
        grad_q[:, queries] = grad_scores @ k[:, :stop]
        grad_k[:, :stop] += grad_scores.mT @ q[:, queries]
    return grad_q.mul_(scale), grad_k.mul_(scale), grad_v
