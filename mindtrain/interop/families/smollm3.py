"""SmolLM3 is Llama with some layers that skip RoPE."""

from typing import Any, ClassVar

from mindtrain.interop.families.family import ConfigReader, Key, every_nth_layer
from mindtrain.interop.families.llama import Llama, read_windows, take_window, write_windows
from mindtrain.model.config import ModelConfig

_PERIOD = 4


class SmolLM3(Llama):
    keys: ClassVar = Llama.keys | {
        "tie_word_embeddings": Key("tie_head", bool, True),
        "max_position_embeddings": Key("max_positions", int, 32768),
    }
    features = ("no_rope_layers", "sliding_window", "global_layers")
    rope_base = 2e6

    def read_layers(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        count = settings["num_layers"]
        skipping = every_nth_layer(reader.take("no_rope_layer_interval", int, _PERIOD), count)
        if has_rope := reader.take_layers("no_rope_layers", count, 1, 0):  # Its 1 means RoPE.
            skipping = tuple(layer for layer in range(count) if not has_rope[layer])
        sliding = skipping if reader.take("use_sliding_window", bool, False) else ()
        others = (layer for layer in range(count) if layer not in sliding)
        windows = read_windows(reader, count, take_window(reader, None), others)
        return {"no_rope_layers": skipping} | windows

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        has_rope = [int(layer not in config.no_rope_layers) for layer in range(config.num_layers)]
        content = {"no_rope_layers": has_rope, "use_sliding_window": bool(config.sliding_window)}
        # The default padding token is Llama 3's, which a smaller vocabulary lacks.
        return (
            super().write_config(config) | write_windows(config) | content | {"pad_token_id": None}
        )

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        return "smollm3" if config.no_rope_layers else "llama"

    def why_not_in_llama_cpp(self, config: ModelConfig) -> str | None:
        if set(config.no_rope_layers) in (set(), set(every_nth_layer(_PERIOD, config.num_layers))):
            return None
        return "llama.cpp's SmolLM3 skips RoPE in every fourth layer, and in no other"
