"""Causal attention, with as many or fewer key and value heads than query heads.

A packed row holds several documents, which must not attend to each other. There are three ways:

- The reference masks the scores with a boolean matrix, whose size is quadratic in the length.
- Variable-length flash attention takes the documents' bounds.
- The other kernels take no mask. For them, queries and keys get 16 more features that encode
  their document's number. The product of these is exactly zero within a document and hugely
  negative across two, so plain causal attention keeps the documents apart.

Variable-length flash attention also takes a sliding window. For the other fast kernels, the queries
go a block at a time with the keys that they can see, so that the masks' size is linear in length.
"""

import inspect
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.cpu_attention import CausalAttention

# Each list is in order of preference. They leave out torch's fallback, whose memory is quadratic.
# Flash attention is in each list because it is the only one that the planner's CPU tensors have.
_CUDA_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION],
}
_HEAD_ALIGNMENT = 8
_WINDOW_QUERIES = 512
_DOCUMENT_BITS = (MAX_SEQUENCES - 1).bit_length()
_PENALTY = 2.0**15  # A score falls by this for each bit that differs. It is exact in fp16.
# torch 2.11 has no such argument, and takes grouped queries without being asked.
_GQA_OPTIONS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class Documents(NamedTuple):
    """Where the documents lie in packed rows."""

    positions: Tensor  # [rows, length]: each token's position within its document
    ids: Tensor  # [rows, length]: each token's document, numbered within its row
    bounds: Tensor | None = None  # [documents + 1]: their offsets in the flattened rows

    @classmethod
    def from_positions(cls, positions: Tensor, bounds: Tensor | None = None) -> "Documents":
        return cls(positions, ((positions == 0).cumsum(dim=1) - 1).clamp(min=0), bounds)


class CachedAttention(Protocol):
    """Attention that keeps keys and values between the passes of generation: see `paged.py`."""

    positions: Tensor

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kernels: Kernels,
        layer: int,
        scale: float,
        window: int | None,
    ) -> Tensor: ...


class AttentionContext(NamedTuple):
    """What a block of one forward pass needs to know about its tokens."""

    positions: Tensor  # [length] or [rows, length]
    rope: Tensor | None = None  # the positions' cosines and sines
    # Packed rows have the one of these three that their kernel needs.
    document_mask: Tensor | None = None  # [rows, 1, queries, keys]: true within a document
    document_bounds: Tensor | None = None  # [documents + 1]
    document_features: Tensor | None = None  # [rows, length, 1, 16]
    # The experts' balance loss needs [rows, documents, length], with 1 for a document's tokens.
    balance_mask: Tensor | None = None
    kv_cache: CachedAttention | None = None
    window: int | None = None  # A token sees this many, itself included.


def make_context(
    input_ids: Tensor,
    documents: Documents | None,
    kv_cache: CachedAttention | None,
    kernels: Kernels,
) -> AttentionContext:
    if kv_cache:
        return AttentionContext(kv_cache.positions, kv_cache=kv_cache)
    if documents is None:
        return AttentionContext(torch.arange(input_ids.shape[1], device=input_ids.device))
    if kernels.packed_attention == "varlen" and documents.bounds is not None:
        if not torch.compiler.is_compiling():  # One graph then serves any number of documents.
            torch._dynamo.maybe_mark_dynamic(documents.bounds, 0)
        return AttentionContext(documents.positions, document_bounds=documents.bounds)
    if kernels.attention == REFERENCE:
        mask = documents.ids[:, None, :, None] == documents.ids[:, None, None, :]
        return AttentionContext(documents.positions, document_mask=mask)
    features = _document_features(documents.ids)
    return AttentionContext(documents.positions, document_features=features)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    context: AttentionContext,
    kernels: Kernels,
    layer: int = 0,
    scale: float | None = None,
) -> Tensor:
    """The inputs and the result are [rows, length, heads, head_width]."""
    (rows, length, _, width), kernel = q.shape, kernels.attention
    scale, bounds, window = scale or width**-0.5, context.document_bounds, context.window
    if context.kv_cache:
        return context.kv_cache.attend(q, k, v, kernels, layer, scale, window)
    if kernel in _CUDA_BACKENDS and (padding := -width % _HEAD_ALIGNMENT):
        q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    if context.document_features is not None:
        q, k, v = _append_features(q, k, v, context.document_features)
    if bounds is None and window and kernel in ("cudnn", "flash"):
        bounds = torch.arange(rows + 1, dtype=torch.int32, device=q.device) * length
    if bounds is not None:
        return _varlen_attention(q, k, v, bounds, scale, window)[..., :width]
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if kernel == REFERENCE:
        return _reference_attention(q, k, v, scale, context.document_mask, window).transpose(1, 2)
    if window:
        return _windowed_attention(q, k, v, scale, kernel, window)[..., :width]
    return _fast_attention(q, k, v, scale, kernel).transpose(1, 2)[..., :width]


def _reference_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, document_mask: Tensor | None, window: int | None
) -> Tensor:
    """The textbook formula on [rows, heads, length, head_width]."""
    k, v = _one_per_query_head(q, k, v)
    visible = _causal_mask(q, k, window)
    if document_mask is not None:
        visible = visible & document_mask
    scores = (q @ k.mT).float().mul(scale).masked_fill(~visible, -torch.inf)
    return scores.softmax(dim=-1).to(v.dtype) @ v


def _causal_mask(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return visible.triu(keys - queries - window + 1) if window else visible


def _one_per_query_head(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if (group := q.shape[1] // k.shape[1]) == 1:
        return k, v
    return k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)


def _varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    length, sides = q.shape[1], (window - 1 if window else -1, 0)
    arguments: Any = (*(x.flatten(0, 1) for x in (q, k, v)), bounds, bounds, length, length)
    out: Any = varlen_attn(*arguments, scale=scale, window_size=sides, **_GQA_OPTIONS)
    return out.unflatten(0, q.shape[:2])


def _windowed_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, kernel: str | None, window: int
) -> Tensor:
    """Takes [rows, heads, length, head_width], and returns [rows, length, heads, head_width].

    CUDA's efficient kernel has a window of its own, but torch's autograd does not pass it on.
    """
    if kernel not in ("cudnn", "flash", "blocked"):  # The blocks then share these copies.
        k, v = _one_per_query_head(q, k, v)
    results, stop = [], 0
    for block in q.split(_WINDOW_QUERIES, dim=2):
        start, stop = max(0, stop - window + 1), stop + block.shape[2]
        keys, values = k[:, :, start:stop], v[:, :, start:stop]
        results.append(_fast_attention(block, keys, values, scale, kernel, window).transpose(1, 2))
    return torch.cat(results, dim=1)


def _fast_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, kernel: str | None, window: int | None = None
) -> Tensor:
    """The inputs are [rows, heads, length, head_width]. The queries are the last keys."""
    queries, keys = q.shape[2], k.shape[2]
    is_causal = queries == keys and keys <= (window or keys)
    is_training = is_causal and any(x.requires_grad for x in (q, k, v))
    if kernel == "blocked" and is_training:
        return CausalAttention.apply(q, k, v, scale)
    if kernel == "cudnn" and not is_training:  # cuDNN would build a plan for each new length.
        kernel = "flash"
    mask = None
    if queries > 1 and not is_causal:
        mask = _causal_mask(q, k, window)
        kernel = "efficient" if kernel == "flash" else kernel  # Flash attention takes no mask.
    if kernel not in ("cudnn", "flash", "blocked"):
        k, v = _one_per_query_head(q, k, v)
    is_grouped = k.shape[1] < q.shape[1]

    def fused() -> Tensor:
        return F.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )

    if kernel not in _CUDA_BACKENDS:
        return fused()
    with sdpa_kernel(_CUDA_BACKENDS[kernel], set_priority=True):
        return fused()


def _document_features(ids: Tensor) -> Tensor:
    """Returns [rows, length, 1, 16]: the bits of each document id, then their complements."""
    bits = (ids[..., None, None] >> torch.arange(_DOCUMENT_BITS, device=ids.device)) & 1
    return torch.cat((bits, 1 - bits), dim=-1).bool()


def _append_features(
    q: Tensor, k: Tensor, v: Tensor, features: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The values are padded too, because flash attention wants all three of one width."""

    def append(x: Tensor, more: Tensor) -> Tensor:
        return torch.cat((x, more.to(x.dtype).expand(*x.shape[:3], -1)), dim=-1)

    return append(q, ~features * -_PENALTY), append(k, features), F.pad(v, (0, features.shape[-1]))
