"""Causal attention, with as many or fewer key and value heads than query heads."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.context import AttentionContext
from mindtrain.kernels.cpu_attention import CausalAttention
from mindtrain.kernels.documents import widen

# In order of preference. None allows torch's own fallback, whose memory is quadratic in length.
# Flash attention is in each list because it is the only one that the planner's CPU tensors have.
_CUDA_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION],
}
_HEAD_ALIGNMENT = 8
# torch 2.11 has no such argument, and takes grouped queries without being asked.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


def attend(
    q: Tensor, k: Tensor, v: Tensor, context: AttentionContext, kernels: Kernels, layer: int = 0
) -> Tensor:
    """On [rows, length, heads, head_width]."""
    width, kernel = q.shape[-1], kernels.attention
    if kernel in _CUDA_BACKENDS and (padding := -width % _HEAD_ALIGNMENT):
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    if context.document_bounds is not None:
        return _within_documents(q, k, v, context.document_bounds, width**-0.5)[..., :width]
    if context.document_marks is not None:
        q, k, v = widen(q, k, v, context.document_marks)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if context.kv_cache is not None:
        k, v = context.kv_cache.extend(layer, k, v)
    return _causal(q, k, v, width**-0.5, kernel).transpose(1, 2)[..., :width]


def _within_documents(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float) -> Tensor:
    length, causal = q.shape[1], (-1, 0)
    arguments: Any = (*(x.flatten(0, 1) for x in (q, k, v)), bounds, bounds, length, length)
    out: Any = varlen_attn(*arguments, scale=scale, window_size=causal, **_GROUPED)
    return out.unflatten(0, q.shape[:2])


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float, kernel: str) -> Tensor:
    """On [rows, heads, length, head_width]; the queries are the last keys."""
    queries, keys = q.shape[2], k.shape[2]
    is_training = queries == keys and any(x.requires_grad for x in (q, k, v))
    if kernel == "blocked" and is_training:
        return CausalAttention.apply(q, k, v, scale)
    if kernel == "cudnn" and not is_training:  # it builds a plan for each new length
        kernel = "flash"
    mask = None
    if 1 < queries < keys or kernel == REFERENCE:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        kernel = "efficient" if kernel == "flash" else kernel  # which takes no mask
    group = q.shape[1] // k.shape[1]
    if group > 1 and kernel not in ("cudnn", "flash", "blocked"):
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    if kernel == REFERENCE:
        assert mask is not None
        scores = (q @ k.mT).float().mul(scale).masked_fill(~mask, -torch.inf)
        return scores.softmax(dim=-1).to(v.dtype) @ v

    def fused() -> Tensor:
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=queries == keys, scale=scale, enable_gqa=group > 1
        )

    if kernel not in _CUDA_BACKENDS:
        return fused()
    with sdpa_kernel(_CUDA_BACKENDS[kernel], set_priority=True):
        return fused()
