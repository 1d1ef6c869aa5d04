"""MiniMind's and train-llm-from-scratch's files, whose architecture is read from their tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindtrain.console import say
from mindtrain.data.chat.untemplated import PACKED_TEMPLATE
from mindtrain.errors import CheckpointError
from mindtrain.interop.families.llama import llama_layout
from mindtrain.interop.families.minimind import MINIMIND_LENGTH, MINIMIND_SHARED
from mindtrain.interop.layouts import make_layout
from mindtrain.interop.reading.foreign import ForeignModel, Tensors, shares_head, tokenizer_in
from mindtrain.model.config import ModelConfig
from mindtrain.model.presets import from_preset
from mindtrain.tokenizer.base import JSON_FILE, Tokenizer

_MINIMIND_HEADS, _MINIMIND_VOCABULARY = 8, 6400


def read_state_file(path: Path) -> ForeignModel:
    if path.suffix.lower() == ".gguf":
        raise CheckpointError(
            f"{path}: GGUF is written, not read. Name the model that it came from."
        )
    name, tensors = str(path.absolute()), Tensors([path])
    try:
        if "token_embed.weight" in tensors or "transformer.token_embed.weight" in tensors:
            return _from_scratch(
                name, {k.removeprefix("transformer."): v for k, v in tensors.items()}
            )
        if "model.embed_tokens.weight" in tensors:
            # MiniMind names a file after its stage of training.
            config = replace(minimind_config(tensors), is_base=path.stem.startswith("pretrain"))
            if config.vocab_size != _MINIMIND_VOCABULARY:
                _check_is_minimind(path, config)
            layout = llama_layout(config, MINIMIND_SHARED)
            return _MiniMind(name, config, layout, tensors, tokenizer_in(path.absolute().parent))
    except KeyError as error:
        raise CheckpointError(f"{path} lacks {error.args[0]}. Give the whole model.") from None
    except (ValueError, ZeroDivisionError):
        raise CheckpointError(f"The shapes in {path} are those of no known model.") from None
    raise CheckpointError(
        f"{path} is neither MiniMind's nor train-llm-from-scratch's: its first tensor is "
        f"{next(iter(tensors), 'missing')}. For a Hugging Face model, name its folder."
    )


def _check_is_minimind(path: Path, config: ModelConfig) -> None:
    """Any Llama has these tensor names, and no tensor shows the number of heads or RoPE's base."""
    cure = "For another model, name its folder, with its config.json."
    if path.suffix.lower() != ".pth" or not config.tie_head:
        raise CheckpointError(f"{path} has Llama's tensors, but is not MiniMind's. {cure}")
    say(f"Reading {path} as MiniMind's, with {_MINIMIND_HEADS} heads and its RoPE. {cure}")


def minimind_config(tensors: Mapping[str, Tensor]) -> ModelConfig:
    """The tensors give the sizes. The rest is the preset's, and only MiniMind3 has QK-norm."""
    first = "model.layers.0"
    vocabulary, width = tensors["model.embed_tokens.weight"].shape
    head_size = len(tensors[f"{first}.self_attn.q_proj.weight"]) // _MINIMIND_HEADS
    settings: dict[str, Any] = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_layers": _count(tensors, r"model\.layers\.(\d+)\."),
        "num_kv_heads": len(tensors[f"{first}.self_attn.k_proj.weight"]) // head_size,
        "head_size": None if head_size * _MINIMIND_HEADS == width else head_size,
        "trained_length": MINIMIND_LENGTH,
        "tie_head": shares_head(tensors, "model.embed_tokens.weight"),
    }
    mlp = f"{first}.mlp"
    if f"{mlp}.gate.weight" in tensors:
        settings |= {
            "use_moe": True,
            "num_experts": len(tensors[f"{mlp}.gate.weight"]),
            "shared_experts": int(f"{mlp}.{MINIMIND_SHARED}.up_proj.weight" in tensors),
            "normalize_routing": True,
        }
        mlp += ".experts.0"
    settings["ffn_size"] = len(tensors[f"{mlp}.up_proj.weight"])
    has_qk_norm = f"{first}.self_attn.q_norm.weight" in tensors
    return from_preset("minimind3" if has_qk_norm else "minimind2", **settings)


class _MiniMind(ForeignModel):
    def tokenizer(self, given: str | None = None) -> Tokenizer:
        """MiniMind2's and MiniMind3's tokenizers have one size, and almost no id in common."""
        tokenizer = super().tokenizer(given)
        is_theirs = (
            tokenizer.file_name == JSON_FILE and tokenizer.vocab_size == _MINIMIND_VOCABULARY
        )
        if is_theirs and bool(tokenizer.token_id("<think>")) != self.model_config.qk_norm:
            say(
                f"Warning: {self.name} is a MiniMind{3 if self.model_config.qk_norm else 2} model, "
                "and the tokenizer looks like the other generation's. Check --tokenizer."
            )
        return tokenizer


class _FromScratch(ForeignModel):
    reward_head: Tensor | None = None

    def score_weight(self) -> Tensor | None:
        return None if self.reward_head is None else self.reward_head.float().flatten()


def _from_scratch(name: str, tensors: dict[str, Tensor]) -> ForeignModel:
    reward_head = tensors.pop("reward_head.weight", None)
    vocabulary, width = tensors["token_embed.weight"].shape
    heads = _count(tensors, r"attn_blocks\.0\.attn\.heads\.(\d+)\.")
    config = from_preset(
        "gpt-406m",
        vocab_size=vocabulary,
        hidden_size=width,
        num_layers=_count(tensors, r"attn_blocks\.(\d+)\."),
        num_heads=heads,
        ffn_size=len(tensors["attn_blocks.0.mlp.hidden.weight"]),
        max_positions=len(tensors["position_embed.weight"]),
    )
    if not any(".attn.proj." in key for key in tensors):  # Older files only join the heads.
        say(
            f"{name} is an older file. It is read with attention scaled by the head's width. The "
            "very first train-llm-from-scratch used the model's width, and no file shows which."
        )
        for layer in range(config.num_layers):
            tensors[f"attn_blocks.{layer}.attn.proj.weight"] = torch.eye(width)
            tensors[f"attn_blocks.{layer}.attn.proj.bias"] = torch.zeros(width)
    root = {
        "embedding": "token_embed.weight",
        "positions": "position_embed.weight",
        "head": "lm_head.weight",
        "head_bias": "lm_head.bias",
        "norm.weight": "layer_norm.weight",
        "norm.bias": "layer_norm.bias",
    }
    roles = ("query", "key", "value")
    block = {
        "attention.norm": ["ln1"],
        "attention.qkv": [f"attn.heads.{head}.{role}" for role in roles for head in range(heads)],
        "attention.out": ["attn.proj"],
        "ffn.norm": ["ln2"],
        "ffn.mlp.up": ["mlp.hidden"],
        "ffn.mlp.down": ["mlp.proj"],
    }
    layout = make_layout(config, root, "attn_blocks.", block)
    if reward_head is not None and reward_head.shape != (1, width):
        raise ValueError("the reward head has another shape")
    model = _FromScratch(name, config, layout, tensors, "openai-community/gpt2")
    model.reward_head = reward_head
    if not Path(name).stem.startswith(("base", "pretrain", "transformer")):  # their stages' names
        model.usual_template = PACKED_TEMPLATE
    return model


def _count(tensors: Mapping[str, Tensor], pattern: str) -> int:
    return len({match[1] for name in tensors if (match := re.match(pattern, name))})
