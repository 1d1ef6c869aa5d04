"""GPT-2, the one family with learned positions."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from mindtrain.interop.families.family import (
    ConfigReader,
    Family,
    Key,
    Model,
    unsupported,
    with_zeros,
)
from mindtrain.interop.layouts import Layout, make_layout
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt_spec import parameter_shapes
from mindtrain.model.weights import WeightSource

_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu"}
_BIASES = {"qkv_bias": True, "attention_bias": True, "ffn_bias": True}


class GPT2(Family):
    traits: ClassVar = {"positions": "learned"}
    keys: ClassVar = {
        "vocab_size": Key("vocab_size", int, 50257),
        "tie_word_embeddings": Key("tie_head", bool, True),
        "n_embd": Key("hidden_size", int, 768),
        "n_layer": Key("num_layers", int, 12),
        "n_head": Key("num_heads", int, 12),
        "n_inner": Key("ffn_size", int, None),
        "n_positions": Key("max_positions", int, 1024),
        "layer_norm_epsilon": Key("norm_eps", float, 1e-5),
    }

    def layout(self, config: ModelConfig, stored: Collection[str] = ()) -> Layout:
        prefix = "" if "wte.weight" in stored else "transformer."  # OpenAI's own files have none.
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

    def why_unsupported(self, config: ModelConfig) -> str | None:
        features = {
            "RMSNorm": config.norm == "rms",
            "a gated feed-forward layer": config.is_gated,
            "QK-norm": config.qk_norm,
            "experts": config.use_moe,
            "grouped queries": config.kv_heads != config.num_heads,
            "a head size of its own": config.head_width * config.num_heads != config.hidden_size,
        }
        return unsupported(
            "learned positions come only in GPT-2", features | self.lacked_features(config)
        )

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        reader.require("scale_attn_weights", True)
        settings = super().read_config(reader) | _BIASES
        if settings["ffn_size"] is None:
            settings["ffn_size"] = 4 * settings["hidden_size"]
        activation = _ACTIVATIONS[reader.require("activation_function", *_ACTIVATIONS)]
        return settings | {"activation": activation, "norm": "layer", "num_kv_heads": None}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {
            "architectures": ["GPT2LMHeadModel"],
            "activation_function": "gelu_new" if config.activation == "gelu" else "relu",
            "attn_pdrop": 0.0,
            "resid_pdrop": config.dropout,
            "embd_pdrop": config.dropout,
        }

    def for_transformers(self, model: Model) -> Model:
        return with_zeros(_fold_head_bias(*model) if model[0].head_bias else model, **_BIASES)

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        return "gpt2"


def _fold_head_bias(config: ModelConfig, weights: WeightSource) -> Model:
    """Moves the head's bias into its matrix, since GPT-2's head has no bias.

    The normalised features sum to zero, so the last one is redundant. The final norm is changed to
    output a constant 1 in its place, and the head's last column becomes the bias.
    """
    shapes = parameter_shapes(config)

    def read(name: str) -> Tensor:
        return weights(name, shapes[name]).double()

    def folded(name: str, shape: torch.Size) -> Tensor:
        if name in ("norm.weight", "norm.bias"):
            return ((torch.arange(shape[0]) == shape[0] - 1) == (name == "norm.bias")).float()
        if name != "head":
            return weights(name, shape)
        head = read("embedding" if config.tie_head else "head")
        result = head * read("norm.weight")
        result = result - result[:, -1:]
        result[:, -1] = head @ read("norm.bias") + read("head_bias")
        return result.float()

    return replace(config, head_bias=False, tie_head=False), folded
