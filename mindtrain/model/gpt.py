"""The GPT behind every preset: a pre-norm decoder with grouped-query attention.

`forward` embeds the tokens, runs the blocks, and hands the final hidden states to a loss head.
`Kernels` names the implementation of each costly operation, and changes only the rounding.
Initial weights are in `gpt_spec.py`. LoRA, recomputation and sharding are applied from outside.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.kernels.attention import (
    AttentionContext,
    CachedAttention,
    Documents,
    attend,
    make_context,
)
from mindtrain.kernels.choice import REFERENCES, Kernels, Workload, choose_kernels
from mindtrain.kernels.embedding import lookup
from mindtrain.kernels.hardware import detect_hardware
from mindtrain.kernels.linear import block_linear, compute_dtype, working_weight
from mindtrain.kernels.loss import Head, HeadInputs
from mindtrain.kernels.norm import rms_norm
from mindtrain.kernels.rope import rotate
from mindtrain.kernels.swiglu import swiglu
from mindtrain.model.config import ModelConfig


class GPT(nn.Module):
    def __init__(self, config: ModelConfig, make_ffn: Callable[[ModelConfig], nn.Module]) -> None:
        """`make_ffn` is DenseFeedForward, or MixtureOfExperts from `moe.py`."""
        super().__init__()
        self.config = config
        self.kernels: Kernels | None = None  # set by training; None uses `_default_kernels`
        vocabulary, width = config.vocab_size, config.hidden_size
        # These are parameters of the root and not of submodules, so that sharding backends keep
        # them gathered during the whole forward pass, where the loss head needs them.
        self.embedding = _parameter(vocabulary, width)
        learned = config.positions == "learned"
        self.positions = _parameter(config.max_positions, width) if learned else None
        self.head = None if config.tie_head else _parameter(vocabulary, width)  # output weights
        self.head_bias = _parameter(vocabulary) if config.head_bias else None
        self.blocks = nn.ModuleList(
            Block(config, layer, make_ffn(config)) for layer in range(config.num_layers)
        )
        self.norm = make_norm(config)

    def forward(
        self,
        input_ids: Tensor,  # [rows, length]
        *,
        head: Head | None = None,  # a function of the hidden states; not `self.head`
        lengths: Tensor | None = None,  # [rows]; how many tokens of each row are not padding
        documents: Documents | None = None,  # for rows that pack several documents
        kv_cache: CachedAttention | None = None,  # for generation; it knows the positions
    ) -> Any:
        """Returns the logits [rows, length, vocabulary], or the dict that `head` returns.

        Training passes a `head` function, which takes the final hidden states and the output
        weights, and computes the loss a chunk of tokens at a time, so that the logits never exist
        all at once. A mixture of experts adds `expert_load` [layers, experts] and `balance_loss`
        to that dict. The latter is summed over layers and documents; the trainer's `Loss` divides
        it by the global number of documents, so that batching does not change it.
        """
        config = self.config
        end = config.max_positions if kv_cache else input_ids.shape[1]
        if documents is None and end > config.max_positions:
            raise ValueError(f"{end} tokens; this model takes {config.max_positions}.")
        x = self.embed(input_ids)  # [rows, length, hidden]
        if config.scale_embedding:
            x = x * math.sqrt(config.hidden_size)
        kernels = self.kernels or _default_kernels(
            x.device, compute_dtype(x), **config.kernel_needs
        )
        context = make_context(input_ids, documents, kv_cache, kernels)
        if config.use_moe and not kv_cache:  # generation needs no balance loss
            context = context._replace(balance_mask=_balance_mask(input_ids, lengths, documents))
        x = self.block_inputs(x, context.positions)
        contexts = _layer_contexts(context, config, end)
        x, router_stats = self.run_blocks(range(len(self.blocks)), x, contexts, kernels)

        final = self.head_inputs(x, kernels)
        if head is None:
            return final.logits()
        results = head(final)
        if router_stats:
            stats = torch.stack(router_stats)  # [layers, 1 + experts]
            results |= {"balance_loss": stats[:, 0].sum(), "expert_load": stats[:, 1:].detach()}
        return results

    def embed(self, input_ids: Tensor) -> Tensor:
        return lookup(input_ids, working_weight(self, "embedding"), self.kernels)

    def block_inputs(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.positions is not None:
            x = x + lookup(positions, self.positions, self.kernels)
        return F.dropout(x, self.config.dropout, self.training)

    def head_inputs(self, x: Tensor, kernels: Kernels) -> HeadInputs:
        output_weight = working_weight(self, "embedding" if self.config.tie_head else "head")
        return HeadInputs(self.norm(x, kernels), output_weight, self.head_bias, kernels)

    def run_blocks(
        self, layers: range, x: Tensor, contexts: list[AttentionContext], kernels: Kernels
    ) -> tuple[Tensor, list[Tensor]]:
        """This takes a range so that activation checkpointing can recompute blocks in groups."""
        router_stats = []
        for layer in layers:
            x, stats = self.blocks[layer](x, contexts[layer], kernels)
            if stats is not None:
                router_stats.append(stats)
        return x, router_stats


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, ffn: nn.Module) -> None:
        super().__init__()
        self.attention = Attention(config, layer)  # each half begins with its own norm
        self.ffn = ffn
        self.attention_post_norm = make_norm(config) if config.post_norm else None
        self.ffn_post_norm = make_norm(config) if config.post_norm else None
        self.dropout = config.dropout

    def forward(
        self, x: Tensor, context: AttentionContext, kernels: Kernels
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the residual stream, and the router's statistics if the block has experts."""
        x = self._add(x, self.attention(x, context, kernels), self.attention_post_norm, kernels)
        update, router_stats = self.ffn(x, context, kernels)
        return self._add(x, update, self.ffn_post_norm, kernels), router_stats

    def _add(self, x: Tensor, update: Tensor, norm: nn.Module | None, kernels: Kernels) -> Tensor:
        update = update if norm is None else norm(update, kernels)
        return x + F.dropout(update, self.dropout, self.training)


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer, self.scale = layer, config.score_scale
        self.heads = [config.num_heads, config.kv_heads, config.kv_heads]
        q, k, v = (count * config.head_width for count in self.heads)
        self.norm = make_norm(config)
        projections = {"q_proj": q, "k_proj": k, "v_proj": v}
        self.qkv = Linear(config.hidden_size, projections, config.qkv_bias)
        self.q_norm = RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_width, config.norm_eps) if config.qk_norm else None
        self.out = Linear(q, {"o_proj": config.hidden_size}, config.attention_bias)

    def forward(self, x: Tensor, context: AttentionContext, kernels: Kernels) -> Tensor:
        fused = self.qkv(self.norm(x, kernels), kernels).unflatten(-1, (sum(self.heads), -1))
        q, k, v = fused.split(self.heads, dim=2)  # each [rows, length, heads, head_width]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, kernels), self.k_norm(k, kernels)
        if (
            context.rope is not None and context.kv_cache
        ):  # In decoding, calls cost more than bytes.
            q, k = rotate(torch.cat((q, k), 2), context.rope, kernels).split(self.heads[:2], dim=2)
        elif context.rope is not None:
            q, k = rotate(q, context.rope, kernels), rotate(k, context.rope, kernels)
            v = v.contiguous()  # as a view of `fused`, it would keep the unrotated q and k alive
        # Only the KV cache uses the layer index. torch.compile specialises on any int that is read,
        # so training passes 0, and all blocks share one graph.
        layer = self.layer if context.kv_cache else 0
        return self.out(attend(q, k, v, context, kernels, layer, self.scale).flatten(2), kernels)


class DenseFeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = make_norm(config)
        self.mlp = MLP(config, config.ffn_width)

    def forward(
        self, x: Tensor, context: AttentionContext, kernels: Kernels
    ) -> tuple[Tensor, None]:
        """It has the signature of MixtureOfExperts, but no router statistics to return."""
        return self.mlp(self.norm(x, kernels), kernels), None


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.activation = config.activation
        gate = {"gate_proj": width} if config.is_gated else {}
        self.up = Linear(config.hidden_size, gate | {"up_proj": width}, config.ffn_bias)
        self.down = Linear(width, {"down_proj": config.hidden_size}, config.ffn_bias)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        # Flattened first: a reshape after ReLU would make the compiler save an extra mask.
        inner = activate(self.up(x.flatten(0, -2), kernels), self.activation, kernels)
        return self.down(inner, kernels).view(x.shape)


def activate(x: Tensor, activation: str, kernels: Kernels) -> Tensor:
    if activation == "swiglu":
        return swiglu(x, kernels)
    if activation == "geglu":
        gate, up = x.chunk(2, dim=-1)
        return activate(gate, "gelu", kernels) * up
    return F.relu(x) if activation == "relu" else F.gelu(x, approximate="tanh")


class Linear(nn.Linear):
    """One or more projections fused into one matrix. `projections` gives each its output size."""

    def __init__(self, inputs: int, projections: dict[str, int], bias: bool) -> None:
        super().__init__(inputs, sum(projections.values()), bias)
        self.projections = projections

    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        # `working_weight` is the weight, unless it is quantized or has a 16-bit copy.
        return block_linear(x, working_weight(self, "weight"), self.bias, kernels)


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        return rms_norm(x, self.weight, self.eps, kernels)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)  # they may be stored in bf16
        return F.layer_norm(x, weight.shape, weight, bias, self.eps)  # fused on every device


def make_norm(config: ModelConfig) -> nn.Module:
    kind = RMSNorm if config.norm == "rms" else LayerNorm
    return kind(config.hidden_size, eps=config.norm_eps)


def _layer_contexts(
    context: AttentionContext, config: ModelConfig, length: int
) -> list[AttentionContext]:
    """Gives each layer its window and its RoPE table, which are all that layers differ in.

    The tables have one shape, so the blocks share a compiled graph: two, if only some have a
    window and the rows are longer than it.
    """
    table = local = identity = None
    if config.positions == "rope":
        table = local = rope_table(context.positions, config)
        if config.local_rope_base:
            local = rope_table(context.positions, config, config.local_rope_base)
        if config.no_rope_layers:
            identity = torch.stack((torch.ones_like(table[0]), torch.zeros_like(table[1])))
    contexts = []
    for layer in range(config.num_layers):
        window = config.window_of(layer)
        rope = identity if layer in config.no_rope_layers else local if window else table
        contexts.append(
            context._replace(rope=rope, window=window if window and window < length else None)
        )
    return contexts


def rope_table(positions: Tensor, config: ModelConfig, local_base: float | None = None) -> Tensor:
    """Returns RoPE's cosines and sines, [2, *positions.shape, 1, head_width / 2].

    They are computed in each call, because a backend might cast a buffer to 16 bits.
    """
    pairs = torch.arange(config.head_width // 2, device=positions.device).float()
    frequencies = 1.0 / (local_base or config.rope_base) ** (2 * pairs / config.head_width)
    factor = None if local_base else config.rope_scaling
    if factor:
        frequencies = frequencies.lerp(frequencies / factor, stretched_share(pairs, config))
    angles = positions.float()[..., None, None] * frequencies
    table = torch.stack((angles.cos(), angles.sin()))
    if factor and config.rope_type == "yarn":  # it also sharpens attention a little
        return table * (config.rope_attention_factor or 1 + 0.1 * math.log(factor))
    return table


def stretched_share(pairs: Tensor, config: ModelConfig) -> Tensor:
    """Is 0 for the pairs that turn often within the original length, and 1 for the slowest."""
    assert config.rope_original_length
    (fast, slow), width = config.rope_turns, config.head_width
    first_turns = config.rope_original_length / (2 * math.pi)
    if config.rope_type == "linear":
        return torch.ones_like(pairs)
    if config.rope_type == "llama3":  # its ramp is linear in the turns
        turns = first_turns / config.rope_base ** (2 * pairs / width)
        return ((fast - turns) / (fast - slow)).clamp(0, 1)
    # YaRN's is linear in the pair's number, here with the bounds of transformers' version.
    first = max(0, math.floor(width / 2 * math.log(first_turns / fast, config.rope_base)))
    last = min(width - 1, math.ceil(width / 2 * math.log(first_turns / slow, config.rope_base)))
    return ((pairs - first) / ((last - first) or 0.001)).clamp(0, 1)


def _balance_mask(input_ids: Tensor, lengths: Tensor | None, documents: Documents | None) -> Tensor:
    """Returns [rows, documents, length], with 1 where a real token belongs to that document."""
    if lengths is None:
        return torch.ones_like(input_ids, dtype=torch.float32)[:, None]
    tokens = torch.arange(input_ids.shape[1], device=lengths.device) < lengths[:, None, None]
    if documents:
        numbers = torch.arange(MAX_SEQUENCES, device=lengths.device)[:, None]  # a row's limit
        tokens = tokens & (documents.ids[:, None] == numbers)
    return tokens.float()


# The decorator lets a user compile or export the whole model. torch 2.11 only passes plain values
# to such a function, so it does not take the config.
@torch.compiler.assume_constant_result
def _default_kernels(device: torch.device, dtype: torch.dtype, **needs: Any) -> Kernels:
    """Triton's kernels are left out, because nothing has checked that they run on this machine."""
    hardware = replace(detect_hardware(device), has_triton=False)
    return choose_kernels(hardware, Workload(dtype, **needs))


def _parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))
