"""The model families of transformers and llama.cpp, each for both import and export."""

from mindtrain.interop.families.family import Family
from mindtrain.interop.families.gemma import Gemma3, Gemma3WithImages
from mindtrain.interop.families.gpt2 import GPT2
from mindtrain.interop.families.llama import Llama
from mindtrain.interop.families.minimind import MiniMind
from mindtrain.interop.families.mistral import Ministral, Mistral
from mindtrain.interop.families.qwen import Qwen2, Qwen2Moe, Qwen3, Qwen3Moe
from mindtrain.interop.families.smollm3 import SmolLM3
from mindtrain.model.config import ModelConfig

# The keys are config.json's model_type.
FAMILIES: dict[str, Family] = {
    "llama": Llama(),
    "mistral": Mistral(),
    "ministral": Ministral(),
    "qwen2": Qwen2(),
    "smollm3": SmolLM3(),
    "gemma3_text": Gemma3(),
    "qwen3": Qwen3(),
    "qwen3_moe": Qwen3Moe(),
    "qwen2_moe": Qwen2Moe(),
    "gpt2": GPT2(),
    "gemma3": Gemma3WithImages(),
    "minimind": MiniMind(),
}


def family_of(config: ModelConfig) -> tuple[str, Family]:
    """Returns the family to export a model as, with its model_type.

    That is the one that it came from, or else the first that holds it. If none does, it is the
    first whose traits the model has, which can say what is lacking.
    """
    near = [
        (model_type, family)
        for model_type, family in FAMILIES.items()
        if all(getattr(config, field) == value for field, value in family.traits.items())
    ]
    able = [entry for entry in near if not entry[1].why_unsupported(config)]
    return next((entry for entry in able if entry[0] == config.model_type), (able or near)[0])
