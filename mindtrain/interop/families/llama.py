"""Llama, which the other families with RoPE build on."""

from collections.abc import Collection, Iterable
from typing import Any, ClassVar

from mindtrain.interop.families.family import (
    ConfigReader,
    Family,
    Key,
    Model,
    unsupported,
    with_zeros,
)
from mindtrain.interop.families.rope import read_rope, write_rope
from mindtrain.interop.layouts import Layout, Part, make_layout
from mindtrain.model.config import ModelConfig

STACKED_EXPERTS = ".experts.gate_up_proj"
FULL, SLIDING = "full_attention", "sliding_attention"
NO_BIASES = {"qkv_bias": False, "attention_bias": False, "ffn_bias": False}


class Llama(Family):
    traits: ClassVar[dict[str, Any]] = {"positions": "rope", "qk_norm": False, "use_moe": False}
    activation = "swiglu"
    rope_base = 1e4  # This is transformers' default.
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
            config.activation: config.activation != self.activation,
            "a bias on the head": config.head_bias,
            "feed-forward biases beside QK-norm": config.ffn_bias and config.qk_norm,
        }
        nearest = f"the nearest architecture is {type(self).__name__}"
        return unsupported(nearest, features | self.lacked_features(config))

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        reader.require("hidden_act", "silu", "swish")
        settings = super().read_config(reader)
        settings.setdefault("qkv_bias", settings["attention_bias"])
        return settings | self.read_layers(reader, settings) | self.read_rope(reader, settings)

    def read_layers(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the fields that say how the layers differ."""
        for kind in reader.take("layer_types", list, []):
            ConfigReader({"layer_types": kind}).require("layer_types", FULL)
        return {}

    def read_rope(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        return read_rope(reader, settings["max_positions"], self.rope_base)

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {"hidden_act": "silu"} | write_rope(config)

    def for_transformers(self, model: Model) -> Model:
        if model[0].qkv_bias or model[0].attention_bias:  # One key switches both on.
            return with_zeros(model, qkv_bias=True, attention_bias=True)
        return model

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        return "llama"


def without_bias_keys(keys: dict[str, Key]) -> dict[str, Key]:
    return {name: key for name, key in keys.items() if not name.endswith("_bias")}


def take_window(reader: ConfigReader, usual: int | None) -> int | None:
    """Here a null differs from a missing key."""
    return reader.take("sliding_window", int, None if "sliding_window" in reader.nulls else usual)


def read_windows(
    reader: ConfigReader, count: int, window: int | None, usual_global: Iterable[int]
) -> dict[str, Any]:
    """`usual_global` are the layers without the window where the file has no layer_types."""
    if kinds := reader.take_layers("layer_types", count, FULL, SLIDING):
        usual_global = (layer for layer, kind in enumerate(kinds) if kind == FULL)
    layers = tuple(usual_global)
    if window is None or len(layers) == count:
        return {}
    return {"sliding_window": window, "global_layers": layers}


def write_windows(config: ModelConfig) -> dict[str, Any]:
    kinds = [SLIDING if config.window_of(layer) else FULL for layer in range(config.num_layers)]
    return {"sliding_window": config.sliding_window, "layer_types": kinds}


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
    if config.post_norm:  # Gemma gives Llama's name for one norm to another.
        block["attention_post_norm"] = block["ffn.norm"]
        block["ffn.norm"] = ["pre_feedforward_layernorm"]
        block["ffn_post_norm"] = ["post_feedforward_layernorm"]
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
