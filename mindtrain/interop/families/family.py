"""The base class of the model families, and its helpers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, MutableMapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mindtrain.errors import ConfigError
from mindtrain.interop.layouts import Layout, NamedTensors, split_into_parts
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt_spec import parameter_shapes
from mindtrain.model.weights import WeightSource

Model = tuple[ModelConfig, WeightSource]
_MOST_LAYERS = 10_000
# Our own exports have these keys in config.json.
TRAINED_LENGTH, IS_BASE = "mindtrain_trained_length", "mindtrain_is_base"
# These are labels, generation defaults, and keys that only transformers' own training reads.
_IGNORED_KEYS = re.compile(
    r"_.*|architectures|(torch_)?dtype|transformers(_version|\.js_config)|use_cache|.*_token_ids?"
    r"|initializer_range|.*dropout|.*_pdrop|summary_.*|task_specific_params|n_ctx|id2label|label2id"
    r"|output_.*|return_dict|gradient_checkpointing|pretraining_tp|is_llama_config|unsloth_.*"
    r"|max_window_layers|reorder_and_upcast_attn|do_sample|max_length|temperature|top_[kp]"
    r"|n_special|predict_special_tokens|num_labels|max_sequence_length|min_length|.*_penalty"
    r"|num_(beams|beam_groups|return_sequences)|.*no_repeat_ngram_size|typical_p|chunk_size_.*"
    r"|cache_implementation"
)
# These fields of ModelConfig may be None, so an export writes the property that resolves them.
_RESOLVED = {
    "ffn_size": "ffn_width",
    "num_kv_heads": "kv_heads",
    "head_size": "head_width",
    "normalize_routing": "routing_is_normalized",
}

# Few families have these fields of ModelConfig.
RARE_FEATURES = {
    "sliding_window": "a sliding window",
    "global_layers": "a window in only some layers",
    "local_rope_base": "a second base of RoPE",
    "no_rope_layers": "layers that skip RoPE",
    "post_norm": "norms after the branches",
    "scale_embedding": "scaled embeddings",
    "score_divisor": "a scale of its own for attention",
}


class Key(NamedTuple):
    """A key of config.json that means the same as one field of ModelConfig."""

    field: str
    kind: type
    default: Any = ...  # A key without a default is required.


class ConfigReader:
    """Hands out each key of config.json once, so that unknown ones can be refused by name."""

    def __init__(self, content: dict[str, Any], prefix: str = "") -> None:
        self._left = {key: value for key, value in content.items() if value is not None}
        self.nulls = content.keys() - self._left.keys()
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

    def take_as_given(self, key: str) -> Any:
        return self._left.pop(key, None)

    def take_layers(self, key: str, count: int, *kinds: Any) -> list[Any] | None:
        """Takes a list that has one of `kinds` for each layer."""
        if not (values := self.take(key, list, None)):
            return None
        if len(values) < count:
            raise ConfigError(f"{self._prefix}{key} must have an entry for each of {count} layers.")
        return [ConfigReader({key: v}, self._prefix).require(key, *kinds) for v in values[:count]]

    def refuse_unknown(self) -> None:
        for key, value in self._left.items():
            if not (value is False or value in ([], {}) or _IGNORED_KEYS.fullmatch(key)):
                raise ConfigError(
                    f"mindtrain does not implement {self._prefix}{key} = {value!r:.60}. If it does "
                    "not change the model, remove it from a copy of the folder."
                )


class Family(ABC):
    """One of transformers' architectures. The class has its name, such as Qwen3Moe."""

    traits: ClassVar[dict[str, Any]]  # These fields of ModelConfig tell it from other families.
    keys: ClassVar[dict[str, Key]]  # These keys of config.json are both read and written.
    features: ClassVar[tuple[str, ...]] = ()  # It has these of RARE_FEATURES.

    @abstractmethod
    def layout(self, config: ModelConfig, stored: Collection[str] = ()) -> Layout:
        """Names the tensors. `stored` has a file's own names, for a family with several forms."""

    @abstractmethod
    def why_unsupported(self, config: ModelConfig) -> str | None:
        """Says why a model with this family's traits is still not one of the family."""

    def lacked_features(self, config: ModelConfig) -> dict[str, bool]:
        lacked = (name for name in RARE_FEATURES if name not in self.features)
        return {RARE_FEATURES[name]: bool(getattr(config, name)) for name in lacked}

    def why_not_in_transformers(self, config: ModelConfig) -> str | None:
        """Says why transformers cannot hold a model that llama.cpp may."""
        return None

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        """Returns fields of ModelConfig."""
        settings = self.traits | {
            key.field: reader.take(name, key.kind, key.default) for name, key in self.keys.items()
        }
        if settings["num_layers"] > _MOST_LAYERS:
            raise ConfigError(f"It describes far more layers than the limit of {_MOST_LAYERS:,}.")
        return settings

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        """Returns keys of config.json."""
        return {"architectures": [f"{type(self).__name__}ForCausalLM"]} | {
            name: getattr(config, _RESOLVED.get(key.field, key.field))
            for name, key in self.keys.items()
        }

    def text_name(self, name: str) -> str | None:
        """Returns a stored tensor's name in the text model, or None if it is no part of that."""
        return name

    def settings_in_tensors(self, stored: Collection[str]) -> dict[str, Any]:
        """Returns the fields of ModelConfig that config.json does not show."""
        return {}

    def read_tensors(self, tensors: MutableMapping[str, Tensor], source: str) -> None:
        """Undoes, in place, whatever `write_tensors` does beyond the layout."""
        return None

    def write_tensors(self, config: ModelConfig, weights: WeightSource) -> NamedTensors:
        return split_into_parts(self.layout(config), config, weights)

    def for_transformers(self, model: Model) -> Model:
        """Returns an equivalent model with exactly the parameters that transformers expects."""
        return model

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        """Returns llama.cpp's name for this model's architecture, if it has one."""
        return None

    def why_not_in_llama_cpp(self, config: ModelConfig) -> str | None:
        """Says what llama.cpp has fixed in that architecture, and this model does otherwise."""
        return None


def with_zeros(model: Model, **changes: Any) -> Model:
    """Adds biases or a shared expert of zeros, for an architecture that cannot do without them."""
    config, weights = model
    present = parameter_shapes(config)
    return (
        replace(config, **changes),
        lambda name, shape: weights(name, shape) if name in present else torch.zeros(shape),
    )


def every_nth_layer(period: int, count: int) -> tuple[int, ...]:
    if period < 1:
        raise ConfigError(f"A pattern of layers cannot repeat every {period}.")
    return tuple(range(period - 1, count, period))


def unsupported(family: str, features: dict[str, bool]) -> str | None:
    """`features` are those that the family lacks, each with whether the model has it."""
    present = [feature for feature, is_present in features.items() if is_present]
    return f"{family}, without {' or '.join(present)}" if present else None
