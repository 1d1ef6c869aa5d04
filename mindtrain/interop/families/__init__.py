"""The model families of transformers and llama.cpp, each for both import and export."""

from mindtrain.interop.families.family import Family
from mindtrain.interop.families.gpt2 import GPT2
from mindtrain.interop.families.llama import Llama
from mindtrain.interop.families.qwen import Qwen2Moe, Qwen3, Qwen3Moe
from mindtrain.model.config import ModelConfig

# The keys are config.json's model_type. An export takes the first whose traits the model has.
FAMILIES: dict[str, Family] = {
    "llama": Llama(),
    "qwen3": Qwen3(),
    "qwen3_moe": Qwen3Moe(),
    "qwen2_moe": Qwen2Moe(),
    "gpt2": GPT2(),
}


def family_of(config: ModelConfig) -> tuple[str, Family]:
    """Returns the first family whose traits the model has, with its model_type."""
    return next(
        (model_type, family)
        for model_type, family in FAMILIES.items()
        if all(getattr(config, field) == value for field, value in family.traits.items())
    )
