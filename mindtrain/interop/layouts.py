"""Which of a foreign format's tensors make up each of ours, for both directions."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import WeightSource, parameter_shapes


class Part(NamedTuple):
    """Ours is its parts' rows, end to end."""

    name: str
    shape: tuple[int, ...]  # in our orientation
    transposed: bool = False


Layout = dict[str, list[Part]]
_BLOCK = re.compile(r"blocks\.(\d+)\.(.*?)(\.weight|\.bias|)$")


def make_layout(
    config: ModelConfig, root: dict[str, str], prefix: str, block: dict[str, list[str]]
) -> Layout:
    """`block` has our modules' names, without .weight or .bias, and theirs after `prefix`."""
    keys = config.kv_heads * config.head_width
    layout = {}
    for name, shape in parameter_shapes(config).items():
        if not (match := _BLOCK.match(name)):
            layout[name] = [Part(root[name], tuple(shape))]
            continue
        layer, module, kind = match.groups()
        names = [f"{prefix}{layer}.{theirs}{kind or '.weight'}" for theirs in block[module]]
        rows, rest = (shape[0], ()) if len(shape) == 1 else (shape[:-1].numel(), shape[-1:])
        is_qkv = module == "attention.qkv" and len(names) == 3
        sizes = [rows - 2 * keys, keys, keys] if is_qkv else [rows // len(names)] * len(names)
        layout[name] = [Part(n, (size, *rest)) for n, size in zip(names, sizes, strict=True)]
    return layout


def llama_layout(config: ModelConfig, shared: str = "shared_expert") -> Layout:
    experts = [f"mlp.experts.{index}" for index in range(config.num_experts)]
    root = {
        "embedding": "model.embed_tokens.weight",
        "head": "lm_head.weight",
        "norm.weight": "model.norm.weight",
    }
    block = {
        "attention.norm": ["input_layernorm"],
        "attention.qkv": [f"self_attn.{x}_proj" for x in "qkv"],
        "attention.q_norm": ["self_attn.q_norm"],
        "attention.k_norm": ["self_attn.k_norm"],
        "attention.out": ["self_attn.o_proj"],
        "ffn.norm": ["post_attention_layernorm"],
        "ffn.router": ["mlp.gate"],
    }
    for ours, mlps in {"ffn.mlp": ["mlp"], "ffn": experts, "ffn.shared": [f"mlp.{shared}"]}.items():
        block[f"{ours}.up"] = [f"{mlp}.{x}_proj" for mlp in mlps for x in ("gate", "up")]
        block[f"{ours}.down"] = [f"{mlp}.down_proj" for mlp in mlps]
    return make_layout(config, root, "model.layers.", block)


def gpt2_layout(config: ModelConfig, prefix: str = "transformer.") -> Layout:
    root = {"embedding": "wte.weight", "positions": "wpe.weight"}
    root |= {f"norm.{kind}": f"ln_f.{kind}" for kind in ("weight", "bias")}
    root = {ours: prefix + theirs for ours, theirs in root.items()} | {"head": "lm_head.weight"}
    block = {
        "attention.norm": ["ln_1"],
        "attention.qkv": ["attn.c_attn"],
        "attention.out": ["attn.c_proj"],
        "ffn.norm": ["ln_2"],
        "ffn.mlp.up": ["mlp.c_fc"],
        "ffn.mlp.down": ["mlp.c_proj"],
    }
    return {
        name: [p._replace(transposed=".c_" in p.name and len(p.shape) == 2) for p in parts]
        for name, parts in make_layout(config, root, f"{prefix}h.", block).items()
    }


def join_parts(parts: list[Part], read: Callable[[str], Tensor], shape: torch.Size) -> Tensor:
    pieces = [read(part.name).T if part.transposed else read(part.name) for part in parts]
    return torch.cat(pieces).float().contiguous().view(shape)


def split_into_parts(
    layout: Layout, config: ModelConfig, weights: WeightSource
) -> Iterator[tuple[str, Tensor]]:
    for name, shape in parameter_shapes(config).items():
        whole, parts = weights(name, shape), layout[name]
        pieces = whole.view(-1, *parts[0].shape[1:]).split([part.shape[0] for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            yield part.name, (piece.T if part.transposed else piece).clone().contiguous()
