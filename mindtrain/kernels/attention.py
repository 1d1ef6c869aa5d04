"""Causal attention, with as many or fewer key and value heads than query heads.

Several documents in a row, with no attention between them and no mask.

Variable-length flash attention takes their bounds. For every other kernel, queries and keys get
16 more features, the marks, that spell their document's number. Their product is exactly zero
within a document and hugely negative across two, so plain causal attention keeps them apart.
"""

import inspect
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.cpu_attention import CausalAttention

# In order of preference. None allows torch's own fallback, whose memory is quadratic in length.
# Flash attention is in each list because it is the only one that the planner's CPU tensors have.
_CUDA_BACKENDS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
    "flash": [SDPBackend.FLASH_ATTENTION],
    "efficient": [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION],
}
_HEAD_ALIGNMENT = 8
_BITS = (MAX_SEQUENCES - 1).bit_length()
_PENALTY = 2.0**15  # for each bit that differs; exact in fp16
# torch 2.11 has no such argument, and takes grouped queries without being asked.
_GROUPED: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class Documents(NamedTuple):
    positions: Tensor  # [rows, length]; within each token's document
    ids: Tensor  # [rows, length]; each token's document, numbered within its row
    bounds: Tensor | None = None  # as in `Batch`

    @classmethod
    def from_positions(cls, positions: Tensor, bounds: Tensor | None = None) -> "Documents":
        return cls(positions, ((positions == 0).cumsum(dim=1) - 1).clamp(min=0), bounds)


class KVCache:
    def __init__(self, capacity: int) -> None:
        self.length = 0  # the tokens of earlier passes
        self._capacity = capacity
        self._stores: dict[int, list[Tensor]] = {}

    def extend(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Takes the new tokens' [rows, kv_heads, length, head_width]; returns all so far."""
        rows, heads, added, width = keys.shape
        if layer not in self._stores:
            self._stores[layer] = [
                new.new_empty(rows, heads, self._capacity, width) for new in (keys, values)
            ]
        stores, stop = self._stores[layer], self.length + added
        for store, new in zip(stores, (keys, values), strict=True):
            store[:, :, self.length : stop] = new
        return stores[0][:, :, :stop], stores[1][:, :, :stop]


class AttentionContext(NamedTuple):
    positions: Tensor  # [length] or [rows, length]
    rope: Tensor | None = None  # the positions' cosines and sines
    # Packed rows have one of these two, as their kernel needs.
    document_bounds: Tensor | None = None
    document_marks: Tensor | None = None
    # For the experts' balance, [rows, documents, length]: 1 where a real token is in a document.
    document_tokens: Tensor | None = None
    kv_cache: KVCache | None = None


def make_context(
    input_ids: Tensor, documents: Documents | None, kv_cache: KVCache | None, kernels: Kernels
) -> AttentionContext:
    if documents is None:
        start = kv_cache.length if kv_cache else 0
        positions = torch.arange(start, start + input_ids.shape[1], device=input_ids.device)
        return AttentionContext(positions, kv_cache=kv_cache)
    if kernels.packed_attention == "varlen" and documents.bounds is not None and not kv_cache:
        if not torch.compiler.is_compiling():  # one graph, however many documents there are
            torch._dynamo.maybe_mark_dynamic(documents.bounds, 0)
        return AttentionContext(documents.positions, document_bounds=documents.bounds)
    marks = document_marks(documents.ids)
    return AttentionContext(documents.positions, document_marks=marks, kv_cache=kv_cache)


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


def document_marks(ids: Tensor) -> Tensor:
    """[rows, length, 1, 16]: each bit of the number, then its complement."""
    bits = (ids[..., None, None] >> torch.arange(_BITS, device=ids.device)) & 1
    return torch.cat((bits, 1 - bits), dim=-1).bool()


def widen(q: Tensor, k: Tensor, v: Tensor, marks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """On [rows, length, heads, head_width]. Flash attention wants all three of one width."""

    def marked(x: Tensor, features: Tensor) -> Tensor:
        return torch.cat((x, features.to(x.dtype).expand(*x.shape[:3], -1)), dim=-1)

    return marked(q, ~marks * -_PENALTY), marked(k, marks), F.pad(v, (0, marks.shape[-1]))
