"""RoPE's keys in config.json."""

from typing import Any

from mindtrain.errors import ConfigError
from mindtrain.interop.families.family import ConfigReader
from mindtrain.model.config import USUAL_TURNS, ModelConfig

_TURN_KEYS = {"yarn": ("beta_fast", "beta_slow"), "llama3": ("high_freq_factor", "low_freq_factor")}
_ORIGINAL = "original_max_position_embeddings"


def read_rope(
    reader: ConfigReader, positions: int, usual_base: float, new: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`new` stands for rope_parameters, in a family that has them for each kind of layer."""
    reader.require("partial_rotary_factor", 1.0)
    old = reader.take("rope_scaling", dict, {})
    rope = rope_reader(new or reader.take("rope_parameters", dict, {}), old)
    base = rope.take("rope_theta", float, reader.take("rope_theta", float, usual_base))
    kind = rope.require("rope_type", "default", "yarn", "llama3", "linear")
    scaling = {} if kind == "default" else _read_scaling(rope, kind, positions)
    rope.refuse_unknown()
    return {"rope_base": base} | scaling


def rope_reader(new: dict[str, Any], old: dict[str, Any]) -> ConfigReader:
    """transformers 5 has rope_parameters, and lets the older rope_scaling override them."""
    given = new | old
    kinds = (part.get(key) for part in (old, new) for key in ("rope_type", "type"))
    given |= {"rope_type": next(filter(None, kinds), None), "type": None}
    rope = ConfigReader(given, "rope_scaling." if old else "rope_parameters.")
    rope.require("partial_rotary_factor", 1.0)
    return rope


def _read_scaling(rope: ConfigReader, kind: str, positions: int) -> dict[str, Any]:
    if not 1 <= (factor := rope.take("factor", float)) < 2**31:
        raise ConfigError(f"RoPE's factor must be at least 1 and below 2**31, not {factor}.")
    original = rope.take(_ORIGINAL, int, int(positions / factor) if kind == "linear" else positions)
    settings = {"rope_type": kind, "rope_scaling": factor, "rope_original_length": original}
    fields = ("rope_fast_turns", "rope_slow_turns")
    for index, key in enumerate(_TURN_KEYS.get(kind, ())):
        usual = USUAL_TURNS[kind][index]
        if (turns := rope.take(key, float, usual)) != usual:
            settings[fields[index]] = turns
    if kind == "yarn":
        rope.require("truncate", True)
        settings["rope_attention_factor"] = rope.take("attention_factor", float, None)
        # Qwen's advice is to add YaRN, and to leave max_position_embeddings as it is.
        settings["max_positions"] = max(positions, int(factor * original))
    return {} if factor == 1 and settings.get("rope_attention_factor") in (None, 1) else settings


def write_rope(config: ModelConfig) -> dict[str, Any]:
    """It has the older spelling, which every version and engine reads."""
    if not config.rope_scaling:
        return {"rope_theta": config.rope_base}
    scaling: dict[str, Any] = {"rope_type": config.rope_type, "factor": float(config.rope_scaling)}
    if config.rope_type in _TURN_KEYS:
        scaling[_ORIGINAL] = config.rope_original_length
        scaling |= zip(_TURN_KEYS[config.rope_type], map(float, config.rope_turns), strict=True)
    if config.rope_type == "yarn" and config.rope_attention_factor:
        scaling["attention_factor"] = config.rope_attention_factor
    return {"rope_theta": config.rope_base, "rope_scaling": scaling}
