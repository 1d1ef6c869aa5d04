"""Mistral is Llama with a sliding window. Ministral has the window in only some layers."""

from typing import Any, ClassVar

from mindtrain.interop.families.family import ConfigReader, Key
from mindtrain.interop.families.llama import (
    NO_BIASES,
    Llama,
    read_windows,
    take_window,
    without_bias_keys,
    write_windows,
)
from mindtrain.model.config import ModelConfig


class Mistral(Llama):
    traits: ClassVar = Llama.traits | NO_BIASES
    keys: ClassVar = without_bias_keys(Llama.keys) | {
        "num_key_value_heads": Key("num_kv_heads", int, 8),
        "max_position_embeddings": Key("max_positions", int, 131072),
    }
    features: ClassVar[tuple[str, ...]] = ("sliding_window",)

    def read_layers(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        return read_windows(reader, settings["num_layers"], take_window(reader, 4096), ())

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        return super().write_config(config) | {"sliding_window": config.sliding_window}


class Ministral(Mistral):
    features = ("sliding_window", "global_layers")

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        # transformers cannot run it without a window, even if no layer has one.
        window = config.sliding_window or config.max_positions
        return super().write_config(config) | write_windows(config) | {"sliding_window": window}
