"""One GPT for every preset. It knows nothing of backends, recomputation or objectives."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.kernels.attention import AttentionContext, Documents, KVCache, make_context
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.linear import compute_dtype
from mindtrain.kernels.loss import Head, HeadInputs
from mindtrain.model.attention import Attention
from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import is_adapter
from mindtrain.model.mlp import DenseFeedForward
from mindtrain.model.moe import MixtureOfExperts
from mindtrain.model.norm import make_norm
from mindtrain.model.rope import rope_table
from mindtrain.model.workload import default_kernels


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.attention = Attention(config, layer)
        self.ffn = MixtureOfExperts(config) if config.use_moe else DenseFeedForward(config)
        self.dropout = config.dropout

    def forward(
        self, x: Tensor, context: AttentionContext, kernels: Kernels
    ) -> tuple[Tensor, Tensor | None]:
        x = x + F.dropout(self.attention(x, context, kernels), self.dropout, self.training)
        update, routing = self.ffn(x, context, kernels)
        return x + F.dropout(update, self.dropout, self.training), routing


class GPT(nn.Module):
    """Built without initial values: see `weights.py`."""

    def __init__(self, config: ModelConfig, kernels: Kernels | None = None) -> None:
        """Without `kernels`, it takes those of torch's that suit wherever it is moved."""
        super().__init__()
        self.config, self.kernels = config, kernels
        vocabulary, width = config.vocab_size, config.hidden_size
        # The tables belong to the root, so a tied head is one parameter with one owner, and is
        # whole throughout the forward pass on every sharding backend.
        self.embedding = _parameter(vocabulary, width)
        learned = config.positions == "learned"
        self.positions = _parameter(config.max_positions, width) if learned else None
        self.head = None if config.tie_head else _parameter(vocabulary, width)
        self.head_bias = _parameter(vocabulary) if config.head_bias else None
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.num_layers))
        self.norm = make_norm(config)
        for name, parameter in self.named_parameters() if config.lora_rank else ():
            parameter.requires_grad_(is_adapter(name))

    def forward(
        self,
        input_ids: Tensor,
        *,
        head: Head | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        kv_cache: KVCache | None = None,
    ) -> Any:
        """Logits [rows, length, vocabulary] or, given a `head`, its results.

        To those, a mixture of experts adds `balance_loss` (summed over sequences and layers) and
        `expert_load` [layers, experts], both counting only each row's first `lengths` tokens.
        """
        config, length = self.config, input_ids.shape[1]
        end = length + (kv_cache.length if kv_cache else 0)
        if documents is None and end > config.max_positions:
            raise ValueError(f"{end} tokens; this model takes {config.max_positions}.")
        x = F.embedding(input_ids, self.embedding)
        kernels = self.kernels or default_kernels(config, x.device, compute_dtype(x))
        context = make_context(input_ids, documents, kv_cache, kernels)
        if config.use_moe and not kv_cache:  # generation has no use for the balance
            tokens = _document_tokens(input_ids, lengths, documents)
            context = context._replace(document_tokens=tokens)
        if self.positions is None:
            context = context._replace(rope=rope_table(context.positions, config))
        else:
            x = x + F.embedding(context.positions, self.positions)
        x = F.dropout(x, config.dropout, self.training)
        if config.lora_rank and self.training:
            # Else ZeRO-3's hook on the first block fires before its gradients exist.
            x.requires_grad_()
        x, routings = self.run_blocks(range(config.num_layers), x, context, kernels)
        if kv_cache:
            kv_cache.length = end

        hidden, weight = self.norm(x, kernels), self.embedding if self.head is None else self.head
        if head is None:
            return F.linear(hidden, weight, self.head_bias)
        results = head(HeadInputs(hidden, weight, self.head_bias, kernels))
        if routings:
            routing = torch.stack(routings)
            results |= {"balance_loss": routing[:, 0].sum(), "expert_load": routing[:, 1:].detach()}
        return results

    def run_blocks(
        self, layers: range, x: Tensor, context: AttentionContext, kernels: Kernels
    ) -> tuple[Tensor, list[Tensor]]:
        routings = []
        for layer in layers:
            x, routing = self.blocks[layer](x, context, kernels)
            if routing is not None:
                routings.append(routing)
        return x, routings


def _document_tokens(
    input_ids: Tensor, lengths: Tensor | None, documents: Documents | None
) -> Tensor:
    if lengths is None:
        return torch.ones_like(input_ids, dtype=torch.float32)[:, None]
    tokens = torch.arange(input_ids.shape[1], device=lengths.device) < lengths[:, None, None]
    if documents:
        numbers = torch.arange(MAX_SEQUENCES, device=lengths.device)[:, None]
        tokens = tokens & (documents.ids[:, None] == numbers)
    return tokens.float()


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))
