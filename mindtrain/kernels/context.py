"""What every block of one forward pass needs to know about its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor

from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.documents import Documents, document_marks
from mindtrain.kernels.kv_cache import KVCache


class AttentionContext(NamedTuple):
    positions: Tensor  # [length] or [rows, length]
    rope: Tensor | None = None  # the positions' cosines and sines
    # Packed rows have one of these two, as their kernel needs: see `documents.py`.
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
