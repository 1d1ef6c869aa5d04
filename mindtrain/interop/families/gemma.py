"""Gemma 3's text model: GeGLU, norms around each branch, and a window in most layers."""

import re
from collections.abc import Collection
from typing import Any, ClassVar

from mindtrain.interop.families.family import ConfigReader, Key, every_nth_layer
from mindtrain.interop.families.llama import (
    FULL,
    SLIDING,
    Llama,
    read_windows,
    take_window,
    write_windows,
)
from mindtrain.interop.families.rope import read_rope, rope_reader
from mindtrain.interop.layouts import Layout
from mindtrain.model.config import ModelConfig

_GELU = "gelu_pytorch_tanh"
_IMAGE_KEYS = (
    "vision_config",
    "mm_tokens_per_image",
    *(f"{kind}_token_index" for kind in ("boi", "eoi", "image")),
)


class Gemma3(Llama):
    traits: ClassVar = Llama.traits | {
        "qk_norm": True,
        "activation": "geglu",
        "post_norm": True,
        "scale_embedding": True,
    }
    keys: ClassVar = {name: key for name, key in Llama.keys.items() if name != "mlp_bias"} | {
        "vocab_size": Key("vocab_size", int, 262208),
        "tie_word_embeddings": Key("tie_head", bool, True),
        "num_attention_heads": Key("num_heads", int, 8),
        "num_key_value_heads": Key("num_kv_heads", int, 4),
        "head_dim": Key("head_size", int, 256),
        "query_pre_attn_scalar": Key("score_divisor", int, 256),
        "max_position_embeddings": Key("max_positions", int, 131072),
    }
    features = (
        "sliding_window",
        "global_layers",
        "local_rope_base",
        "post_norm",
        "scale_embedding",
        "score_divisor",
    )
    activation = "geglu"

    def layout(self, config: ModelConfig, stored: Collection[str] = ()) -> Layout:
        """Its norms store their gains less one."""
        return {
            name: [part._replace(offset=float(name.endswith("norm.weight"))) for part in parts]
            for name, parts in super().layout(config, stored).items()
        }

    def why_unsupported(self, config: ModelConfig) -> str | None:
        if config.rope_scaling and config.sliding_window and not config.local_rope_base:
            return "Gemma 3 does not stretch RoPE in the layers with a window"
        return super().why_unsupported(config)

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        reader.require("hidden_activation", _GELU, "gelu_new")
        reader.take("hidden_act", str, None)  # transformers does not read it.
        settings = super().read_config(reader)
        return settings if "sliding_window" in settings else settings | {"local_rope_base": None}

    def read_layers(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        count, period = settings["num_layers"], reader.take("sliding_window_pattern", int, 6)
        return read_windows(
            reader, count, take_window(reader, 4096), every_nth_layer(period, count)
        )

    def read_rope(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        kinds = ConfigReader(reader.take("rope_parameters", dict, {}), "rope_parameters.")
        rope = read_rope(reader, settings["max_positions"], 1e6, kinds.take(FULL, dict, {}))
        local = rope_reader(kinds.take(SLIDING, dict, {}), {})
        local.require("rope_type", "default")
        base = local.take("rope_theta", float, reader.take("rope_local_base_freq", float, 1e4))
        for part in (kinds, local):
            part.refuse_unknown()
        return rope | {"local_rope_base": base}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        content = super().write_config(config) | write_windows(config)
        del content["hidden_act"]
        if period := global_period(config):  # Older readers know no layer_types.
            content["sliding_window_pattern"] = period
        return content | {
            "hidden_activation": _GELU,
            "query_pre_attn_scalar": config.score_divisor or config.head_width,
            "rope_local_base_freq": config.local_rope_base or config.rope_base,
            "sliding_window": config.sliding_window or config.max_positions,  # It must have one.
        }

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        return "gemma3"

    def why_not_in_llama_cpp(self, config: ModelConfig) -> str | None:
        reason = "llama.cpp's Gemma 3 has its layers without a window at even intervals"
        return None if global_period(config) else reason


class Gemma3WithImages(Gemma3):
    """The sizes from 4B up. Only the text model is read."""

    def why_unsupported(self, config: ModelConfig) -> str | None:
        return "the part for images was not kept"

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        for key in _IMAGE_KEYS:
            reader.take_as_given(key)
        text = ConfigReader(reader.take("text_config", dict), "text_config.")
        text.require("model_type", "gemma3_text")
        settings = super().read_config(text)
        text.refuse_unknown()
        return settings | {"tie_head": reader.take("tie_word_embeddings", bool, True)}

    def text_name(self, name: str) -> str | None:
        if re.search("vision_tower|multi_modal_projector", name):
            return None
        return name.replace("language_model.", "")  # It comes before or after "model.".


def global_period(config: ModelConfig) -> int | None:
    """Returns n if the layers without a window are every nth."""
    count = config.num_layers
    layers = tuple(layer for layer in range(count) if not config.window_of(layer))
    period = layers[0] + 1 if layers else count + 1
    return period if layers == every_nth_layer(period, count) else None
