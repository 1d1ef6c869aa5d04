"""The folders of MiniMind2 and MiniMind-3, which hold code for transformers. It is never run."""

from collections.abc import Collection, MutableMapping
from typing import Any, ClassVar

from torch import Tensor

from mindtrain.errors import ConfigError
from mindtrain.interop.families.family import ConfigReader, Key
from mindtrain.interop.families.llama import NO_BIASES, Llama, llama_layout, without_bias_keys
from mindtrain.interop.layouts import Layout
from mindtrain.model.config import ModelConfig

MINIMIND_SHARED = "shared_experts.0"
MINIMIND_LENGTH = 512  # This is the length in their recipe.
_YARN = {"rope_scaling": 16.0, "rope_original_length": 2048, "rope_attention_factor": 1.0}


class MiniMind(Llama):
    traits: ClassVar = Llama.traits | NO_BIASES
    keys: ClassVar = without_bias_keys(Llama.keys) | {
        "vocab_size": Key("vocab_size", int, 6400),
        "tie_word_embeddings": Key("tie_head", bool, True),
        "intermediate_size": Key("ffn_size", int, None),
        "rms_norm_eps": Key("norm_eps", float, 1e-5),
        "max_position_embeddings": Key("max_positions", int, 32768),
        "use_moe": Key("use_moe", bool, False),
    }
    rope_base = 1e6

    def layout(self, config: ModelConfig, stored: Collection[str] = ()) -> Layout:
        return llama_layout(config, MINIMIND_SHARED)

    def why_unsupported(self, config: ModelConfig) -> str | None:
        return "transformers needs remote code for MiniMind"

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        for key, kind in {"auto_map": dict, "flash_attn": bool, "max_seq_len": int}.items():
            reader.take(key, kind, None)
        settings, experts = super().read_config(reader), _read_experts(reader)
        settings["trained_length"] = min(MINIMIND_LENGTH, settings["max_positions"])
        return settings | experts if settings["use_moe"] else settings

    def read_rope(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        """Their code goes by this switch, whatever rope_scaling says."""
        rope = super().read_rope(reader, settings)
        if not reader.take("inference_rope_scaling", bool, False):
            return {"rope_base": rope["rope_base"]}
        if "rope_scaling" in rope and not rope.get("rope_attention_factor"):
            raise ConfigError(
                "mindtrain does not implement MiniMind's first formula for inference_rope_scaling. "
                "Set it to false in a copy of the folder, and use --rope-scaling."
            )
        return _YARN | rope

    def settings_in_tensors(self, stored: Collection[str]) -> dict[str, Any]:
        return {"qk_norm": "model.layers.0.self_attn.q_norm.weight" in stored}

    def read_tensors(self, tensors: MutableMapping[str, Tensor], source: str) -> None:
        """Their embedding is tied to the head, so a file may keep only the head."""
        if "lm_head.weight" in tensors and "model.embed_tokens.weight" not in tensors:
            tensors["model.embed_tokens.weight"] = tensors["lm_head.weight"]


def _read_experts(reader: ConfigReader) -> dict[str, Any]:
    """The two generations name these differently, and a dense model's config has them too."""
    reader.require("scoring_func", "softmax")
    reader.take("seq_aux", bool, None)
    is_second = (count := reader.take("n_routed_experts", int, None)) is not None
    chosen = reader.take("num_experts_per_tok", int, 2 if is_second else 1)
    weight = reader.take("aux_loss_alpha", float, 0.1 if is_second else 5e-4)
    is_normalized = reader.take("norm_topk_prob", bool, True)
    width = reader.take("moe_intermediate_size", int, None)
    return ({"ffn_size": width} if width else {}) | {
        "num_experts": reader.take("num_experts", int, count or 4),
        "experts_per_token": chosen,
        "shared_experts": reader.take("n_shared_experts", int, int(is_second)),
        "normalize_routing": is_normalized and (chosen > 1 or not is_second),
        "balance_weight": reader.take("router_aux_loss_coef", float, weight),
    }
