"""One GPT for every preset. It knows nothing of backends, recomputation or objectives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.data.rows import MAX_SEQUENCES
from mindtrain.model.attention import Attention
from mindtrain.model.cache import LayerCache
from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import is_adapter
from mindtrain.model.mlp import DenseFeedForward
from mindtrain.model.moe import MixtureOfExperts
from mindtrain.model.norm import make_norm
from mindtrain.model.packing import Packing, sequence_marks
from mindtrain.model.rope import rope_table

# From the final hidden states, the head's weight and its bias, to named results.
Head = Callable[[Tensor, Tensor, Tensor | None], dict[str, Tensor]]


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention = Attention(config)
        self.ffn = MixtureOfExperts(config) if config.use_moe else DenseFeedForward(config)
        self.dropout = config.dropout

    def forward(
        self,
        x: Tensor,
        rope: Tensor | None,
        marks: Tensor | None,
        members: Tensor | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor | None]:
        x = x + F.dropout(self.attention(x, rope, marks, cache), self.dropout, self.training)
        update, routing = self.ffn(x, members)
        return x + F.dropout(update, self.dropout, self.training), routing


class GPT(nn.Module):
    """Built without initial values: see `weights.py`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        vocabulary, width = config.vocab_size, config.hidden_size
        # The tables belong to the root, so a tied head is one parameter with one owner, and is
        # whole throughout the forward pass on every sharding backend.
        self.embedding = _parameter(vocabulary, width)
        learned = config.positions == "learned"
        self.positions = _parameter(config.max_positions, width) if learned else None
        self.head = None if config.tie_head else _parameter(vocabulary, width)
        self.head_bias = _parameter(vocabulary) if config.head_bias else None
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.norm = make_norm(config)
        for name, parameter in self.named_parameters() if config.lora_rank else ():
            parameter.requires_grad_(is_adapter(name))

    def forward(
        self,
        input_ids: Tensor,
        *,
        head: Head | None = None,
        lengths: Tensor | None = None,
        packing: Packing | None = None,
        cache: Sequence[LayerCache] | None = None,
    ) -> Any:
        """Logits [rows, length, vocabulary] or, given a `head`, its results.

        To those, a mixture of experts adds `balance_loss` (summed over sequences and layers) and
        `expert_load` [layers, experts], both counting only each row's first `lengths` tokens.
        """
        config, length = self.config, input_ids.shape[1]
        start = cache[0].length if cache else 0
        if packing is None and start + length > config.max_positions:
            raise ValueError(f"{start + length} tokens; this model takes {config.max_positions}.")
        positions = torch.arange(start, start + length, device=input_ids.device)
        positions = packing.positions if packing else positions
        marks = sequence_marks(packing.sequences) if packing else None
        members = _members(input_ids, lengths, packing) if config.use_moe else None

        x, rope = F.embedding(input_ids, self.embedding), None
        if self.positions is None:
            rope = rope_table(positions, config)
        else:
            x = x + F.embedding(positions, self.positions)
        x = F.dropout(x, config.dropout, self.training)
        if config.lora_rank and self.training:
            # Else ZeRO-3's hook on the first block fires before its gradients exist.
            x.requires_grad_()
        x, routings = self.run_blocks(range(config.num_layers), x, rope, marks, members, cache)

        hidden, weight = self.norm(x), self.embedding if self.head is None else self.head
        if head is None:
            return F.linear(hidden, weight, self.head_bias)
        results = head(hidden, weight, self.head_bias)
        if routings:
            routing = torch.stack(routings)
            results |= {"balance_loss": routing[:, 0].sum(), "expert_load": routing[:, 1:].detach()}
        return results

    def run_blocks(
        self,
        layers: range,
        x: Tensor,
        rope: Tensor | None,
        marks: Tensor | None,
        members: Tensor | None,
        cache: Sequence[LayerCache] | None,
    ) -> tuple[Tensor, list[Tensor]]:
        routings = []
        for layer in layers:
            x, routing = self.blocks[layer](
                x, rope, marks, members, cache[layer] if cache else None
            )
            if routing is not None:
                routings.append(routing)
        return x, routings


def _members(input_ids: Tensor, lengths: Tensor | None, packing: Packing | None) -> Tensor:
    """[rows, sequences, length]: 1 where a real token belongs to a sequence."""
    if lengths is None:
        return torch.ones_like(input_ids, dtype=torch.float32)[:, None]
    members = torch.arange(input_ids.shape[1], device=lengths.device) < lengths[:, None, None]
    if packing:
        numbers = torch.arange(MAX_SEQUENCES, device=lengths.device)[:, None]
        members = members & (packing.sequences[:, None] == numbers)
    return members.float()


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))
