"""Training a few tokens' rows of a frozen embedding and head, beside LoRA's adapters.

A base model has never seen a chat's control tokens, and no adapter inside the blocks can single
out one whose row is like those of all other unused tokens. The changes to these rows are the
parameters `embedding_rows` and, with an untied head, `head_rows`. They start at zero. Neither
table gets a gradient of its own, which would be larger than all adapters together.
"""

from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.errors import ConfigError
from mindtrain.kernels.linear import compute_dtype
from mindtrain.kernels.loss import HeadInputs
from mindtrain.kernels.stored import Widened, is_narrower
from mindtrain.model.gpt import GPT

_ALIGNMENT = 8  # A GPU's fast matrix products need widths that are multiples of this.


def add_token_rows(model: nn.Module, ids: tuple[int, ...]) -> None:
    if not isinstance(model, GPT):
        raise ConfigError("model.lora_token_ids is for the built-in GPT. Leave it out.")
    vocabulary, width = model.embedding.shape
    if len(set(ids)) < len(ids) or not 0 <= min(ids) <= max(ids) < vocabulary:
        raise ConfigError(f"model.lora_token_ids must be different ids below {vocabulary:,}.")
    for table in ("embedding",) if model.config.tie_head else ("embedding", "head"):
        rows = nn.Parameter(torch.empty(len(ids), width, device="meta"))
        rows.mindtrain_role = "adapter"  # type: ignore[attr-defined]
        model.register_parameter(f"{table}_rows", rows)
    model.register_buffer("trained_tokens", torch.tensor(ids), persistent=False)
    vars(model).update(embed=MethodType(_embed, model), head_inputs=MethodType(_head_inputs, model))


def _embed(model: Any, input_ids: Tensor) -> Tensor:
    x, rows = GPT.embed(model, input_ids), model.embedding_rows
    changes = (input_ids[..., None] == model.trained_tokens).to(rows.dtype) @ rows
    return x + changes.to(x.dtype)


def _head_inputs(model: Any, *arguments: Any) -> HeadInputs:
    """Each token's change of logit becomes a further hidden feature, which only its row reads."""
    inputs = GPT.head_inputs(model, *arguments)
    hidden, weight, ids = inputs.hidden, inputs.weight, model.trained_tokens
    assert weight is not None
    rows = model.embedding_rows if model.config.tie_head else model.head_rows
    padding, dtype = (0, -len(ids) % _ALIGNMENT), compute_dtype(hidden)
    changes = F.pad(F.linear(hidden, rows).to(hidden.dtype), padding)
    readers = F.pad(
        (torch.arange(len(weight), device=ids.device)[:, None] == ids).to(dtype), padding
    )
    if is_narrower(weight, dtype):
        weight = Widened(weight, readers)
    else:
        weight = torch.cat((weight.to(dtype), readers), dim=-1)
    return inputs._replace(hidden=torch.cat((hidden, changes), dim=-1), weight=weight)
