"""Llama, which the other families with RoPE build on."""

from collections.abc import Collection
from typing import Any, ClassVar

from mindtrain.interop.families.family import (
    ConfigReader,
    Family,
    Key,
    Model,
    unsupported,
    with_zeros,
)
from mindtrain.interop.layouts import Layout, Part, make_layout
from mindtrain.model.config import ModelConfig

STACKED_EXPERTS = ".experts.gate_up_proj"


class Llama(Family):
    traits: ClassVar = {"positions": "rope", "qk_norm": False, "use_moe": False}
    keys: ClassVar = {
        "vocab_size": Key("vocab_size", int),
        "tie_word_embeddings": Key("tie_head", bool, False),
        "hidden_size": Key("hidden_size", int),
        "intermediate_size": Key("ffn_size", int),
        "num_hidden_layers": Key("num_layers", int),
        "num_attention_heads": Key("num_heads", int),
        "num_key_value_heads": Key("num_kv_heads", int, None),
        "head_dim": Key("head_size", int, None),
        "rms_norm_eps": Key("norm_eps", float, 1e-6),
        "max_position_embeddings": Key("max_positions", int, 2048),
        "attention_bias": Key("attention_bias", bool, False),
        "mlp_bias": Key("ffn_bias", bool, False),
    }

    def layout(self, config: ModelConfig, stored: Collection[str] = ()) -> Layout:
        is_stacked = config.use_moe and any(name.endswith(STACKED_EXPERTS) for name in stored)
        return llama_layout(config) | (_stacked_experts(config) if is_stacked else {})

    def why_unsupported(self, config: ModelConfig) -> str | None:
        features = {
            "LayerNorm": config.norm == "layer",
            config.activation: config.activation != "swiglu",
            "a bias on the head": config.head_bias,
            "feed-forward biases beside QK-norm": config.ffn_bias and config.qk_norm,
        }
        return unsupported("RoPE comes in Llama and Qwen", features)

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        reader.require("hidden_act", "silu", "swish")
        reader.require("partial_rotary_factor", 1.0)
        for kind in reader.take("layer_types", list, []):
            ConfigReader({"layer_types": kind}).require("layer_types", "full_attention")
        settings = super().read_config(reader)
        rope = _read_rope(reader, settings["max_positions"])
        return settings | rope | {"qkv_bias": settings["attention_bias"]}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        # RoPE's keys have the older spelling, which every version and engine reads.
        content = {"hidden_act": "silu", "rope_theta": config.rope_base}
        if config.rope_scaling:
            content["rope_scaling"] = {
                "rope_type": "yarn",
                "factor": config.rope_scaling,
                "original_max_position_embeddings": config.rope_original_length,
            }
        return super().write_config(config) | content

    def for_transformers(self, model: Model) -> Model:
        if model[0].qkv_bias or model[0].attention_bias:  # One key switches both on.
            return with_zeros(model, qkv_bias=True, attention_bias=True)
        return model

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        return "llama"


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


def _stacked_experts(config: ModelConfig) -> Layout:
    """transformers 5 keeps all of a layer's experts in two tensors, as we do."""
    count, hidden, width = config.num_experts, config.hidden_size, config.ffn_width
    shapes = {"gate_up": (count, 2 * width, hidden), "down": (count, hidden, width)}
    return {
        f"blocks.{layer}.ffn.{kind.removeprefix('gate_')}": [
            Part(f"model.layers.{layer}.mlp.experts.{kind}_proj", shape)
        ]
        for layer in range(config.num_layers)
        for kind, shape in shapes.items()
    }


def _read_rope(reader: ConfigReader, positions: int) -> dict[str, Any]:
    old, new = reader.take("rope_scaling", dict, {}), reader.take("rope_parameters", dict, {})
    given = new | old
    given.setdefault("rope_type", given.pop("type", "default"))
    rope = ConfigReader(given, "rope_scaling." if old else "rope_parameters.")
    settings = {"rope_base": rope.take("rope_theta", float, reader.take("rope_theta", float, 1e4))}
    rope.require("partial_rotary_factor", 1.0)
    if rope.require("rope_type", "default", "yarn") == "yarn":
        for key, usual in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            rope.require(key, usual)
        settings["rope_scaling"] = rope.take("factor", float)
        original = rope.take("original_max_position_embeddings", int, positions)
        settings["rope_original_length"] = original
    rope.refuse_unknown()
    return settings
