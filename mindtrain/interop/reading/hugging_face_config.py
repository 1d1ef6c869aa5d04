"""transformers' config.json as model settings. Each key is used, known to be inert, or refused."""

import re
from typing import Any

from mindtrain.errors import ConfigError
from mindtrain.model.presets import IMPORTED

# Labels, generation defaults, and what only transformers' own training reads.
_INERT = re.compile(
    r"_.*|architectures|(torch_)?dtype|transformers(_version|\.js_config)|use_cache|.*_token_ids?"
    r"|initializer_range|.*dropout|.*_pdrop|summary_.*|task_specific_params|n_ctx|id2label|label2id"
    r"|output_.*|return_dict|gradient_checkpointing|pretraining_tp|is_llama_config|unsloth_.*"
    r"|max_window_layers|reorder_and_upcast_attn|do_sample|max_length|temperature|top_[kp]"
    r"|n_special|predict_special_tokens|num_labels|max_sequence_length|min_length|.*_penalty"
    r"|num_(beams|beam_groups|return_sequences)|.*no_repeat_ngram_size|typical_p|chunk_size_.*"
)
TRAINED_LENGTH = "mindtrain_trained_length"  # in our own exports
_ACTIVATIONS = {"gelu_new": "gelu", "gelu_pytorch_tanh": "gelu", "relu": "relu"}
_FAMILIES = ("llama", "qwen3", "qwen3_moe", "qwen2_moe", "gpt2")


class _Keys:
    """Hands out each key once, so that what is left over can be named."""

    def __init__(self, content: dict[str, Any], prefix: str = "") -> None:
        self._left = {key: value for key, value in content.items() if value is not None}
        self._prefix = prefix

    def take(self, key: str, kind: type, default: Any = ...) -> Any:
        value = self._left.pop(key, default)
        if value is ...:
            raise ConfigError(f"{self._prefix}{key} is missing. Add it.")
        if value is not None and type(value) not in ((int, float) if kind is float else (kind,)):
            raise ConfigError(f"{self._prefix}{key} must be {kind.__name__}, not {value!r:.60}.")
        return float(value) if kind is float and value is not None else value

    def require(self, key: str, *implemented: Any) -> Any:
        """The first of `implemented` is the default."""
        if (value := self._left.pop(key, implemented[0])) not in implemented:
            raise ConfigError(
                f"mindtrain does not implement {self._prefix}{key} = {value!r:.60}, only "
                f"{', '.join(map(repr, implemented))}."
            )
        return value

    def finish(self) -> None:
        for key, value in self._left.items():
            if not (value is False or value in ([], {}) or _INERT.fullmatch(key)):
                raise ConfigError(
                    f"mindtrain does not implement {self._prefix}{key} = {value!r:.60}. If it does "
                    "not change the model, remove it from a copy of the folder."
                )


def read_architecture(content: dict[str, Any]) -> dict[str, Any]:
    keys = _Keys({"model_type": "missing"} | content)
    family = keys.require("model_type", *_FAMILIES)
    settings = _gpt2(keys) if family == "gpt2" else _llama_like(keys, family)
    length = keys.take(TRAINED_LENGTH, int, settings["max_positions"])
    keys.finish()
    return settings | {"preset": IMPORTED, "trained_length": length}


def _gpt2(keys: _Keys) -> dict[str, Any]:
    keys.require("scale_attn_weights", True)
    width = keys.take("n_embd", int, 768)
    return {
        "vocab_size": keys.take("vocab_size", int, 50257),
        "hidden_size": width,
        "num_layers": keys.take("n_layer", int, 12),
        "num_heads": keys.take("n_head", int, 12),
        "num_kv_heads": None,
        "ffn_size": keys.take("n_inner", int, 4 * width),
        "activation": _ACTIVATIONS[keys.require("activation_function", *_ACTIVATIONS)],
        "norm": "layer",
        "norm_eps": keys.take("layer_norm_epsilon", float, 1e-5),
        "positions": "learned",
        "max_positions": keys.take("n_positions", int, 1024),
        "tie_head": keys.take("tie_word_embeddings", bool, True),
        **dict.fromkeys(("qkv_bias", "attention_bias", "ffn_bias"), True),
    }


def _llama_like(keys: _Keys, family: str) -> dict[str, Any]:
    keys.require("hidden_act", "silu", "swish")
    keys.require("partial_rotary_factor", 1.0)
    if family != "llama":
        keys.require("use_sliding_window", False)
        keys.take("sliding_window", int, None)
    layers, biased = keys.take("num_hidden_layers", int), keys.take("attention_bias", bool, False)
    for kind in keys.take("layer_types", list, []):
        _Keys({"layer_types": kind}).require("layer_types", "full_attention")
    positions = keys.take("max_position_embeddings", int, 2048 if family == "llama" else 32768)
    settings = {
        "vocab_size": keys.take("vocab_size", int),
        "hidden_size": keys.take("hidden_size", int),
        "num_layers": layers,
        "num_heads": keys.take("num_attention_heads", int),
        "num_kv_heads": keys.take("num_key_value_heads", int, None),
        "head_size": keys.take("head_dim", int, 128 if family == "qwen3" else None),
        "ffn_size": keys.take("intermediate_size", int, None if "moe" in family else ...),
        "norm_eps": keys.take("rms_norm_eps", float, 1e-6),
        "qk_norm": family.startswith("qwen3"),
        "max_positions": positions,
        "qkv_bias": keys.take("qkv_bias", bool, True) if family == "qwen2_moe" else biased,
        "attention_bias": biased,
        "ffn_bias": keys.take("mlp_bias", bool, False),
        "tie_head": keys.take("tie_word_embeddings", bool, False),
        **_rope(keys, positions),
    }
    return settings | (_experts(keys, family) if "moe" in family else {})


def _rope(keys: _Keys, positions: int) -> dict[str, Any]:
    old, new = keys.take("rope_scaling", dict, {}), keys.take("rope_parameters", dict, {})
    given = new | old
    given.setdefault("rope_type", given.pop("type", "default"))
    rope = _Keys(given, "rope_scaling." if old else "rope_parameters.")
    settings = {"rope_base": rope.take("rope_theta", float, keys.take("rope_theta", float, 1e4))}
    rope.require("partial_rotary_factor", 1.0)
    if rope.require("rope_type", "default", "yarn") == "yarn":
        for key, usual in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
            rope.require(key, usual)
        settings["rope_scaling"] = rope.take("factor", float)
        original = rope.take("original_max_position_embeddings", int, positions)
        settings["rope_original_length"] = original
    rope.finish()
    return settings


def _experts(keys: _Keys, family: str) -> dict[str, Any]:
    keys.require("decoder_sparse_step", 1)
    width = keys.take("moe_intermediate_size", int)
    shared = keys.take("shared_expert_intermediate_size", int) if family == "qwen2_moe" else 0
    if width < 1 or shared % width:
        raise ConfigError(
            "shared_expert_intermediate_size is no multiple of moe_intermediate_size."
        )
    return {
        "use_moe": True,
        "ffn_size": width,
        "num_experts": keys.take("num_experts", int, keys.take("num_local_experts", int, 128)),
        "experts_per_token": keys.take("num_experts_per_tok", int),
        "shared_experts": shared // width,
        "normalize_routing": keys.take("norm_topk_prob", bool, False),
        "balance_weight": keys.take("router_aux_loss_coef", float, 0.001),
    }
