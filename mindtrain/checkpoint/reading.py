"""A stored model's weights and tokenizer: the interface, and our own checkpoints."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindtrain.checkpoint.folders import candidates, newest_valid
from mindtrain.checkpoint.manifest import Manifest, is_optimizer_file, refuse_unknown_settings
from mindtrain.checkpoint.tensors import StoredTensors, reference_name, weight_key
from mindtrain.errors import CheckpointError
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.quantized import Quantized
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.layout import Box
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import StoredWeights, WeightSource
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import (
    Factors,
    Projections,
    adapted_layers,
    factors_by_matrix,
    joint_factors,
    with_lora,
)
from mindtrain.transforms.score_head import SCORE
from mindtrain.transforms.storage import CODES, SCALES


class ModelSource(ABC):
    name: str  # it opens this source again, from any folder
    model_config: ModelConfig
    has_quantized_base = False
    usual_template: str | None = None  # for the chats of a model whose tokenizer has none

    @property
    def spec(self) -> ModelSpec:
        return gpt_spec(self.model_config)

    @abstractmethod
    def weight(self, name: str, shape: torch.Size) -> Tensor:
        """Returns a fresh fp32 tensor on the CPU, by our name for it."""

    @property
    def weights(self) -> WeightSource:
        """As `weight`, but where the source allows it, a rank reads only its share."""
        return self.weight

    @abstractmethod
    def tokenizer(self, given: str | None = None) -> Tokenizer:
        """Returns its own, or the given one. One that cannot be the model's is refused."""

    def use_spec(self, spec: ModelSpec) -> None:
        """Says that the weights are those of the user's own model."""
        raise CheckpointError(
            f"{self.name} holds a built-in GPT. Leave out your model, or have `build` load it."
        )

    def require_spec(self) -> None:  # noqa: B027
        """Raises if the weights are those of a user's model, whose spec has not been given."""

    def load_buffers(self, model: torch.nn.Module) -> None:  # noqa: B027
        pass

    def base_and_adapter(self) -> tuple[WeightSource, Factors] | None:
        """For a base with a plain LoRA adapter, the two apart."""
        return None

    def score_weight(self) -> Tensor | None:
        """For a reward model or a policy of PPO's, the weight of its score head."""
        return None

    def model(self, device: torch.device | str = "cpu", kernels: Kernels | None = None) -> Any:
        model = self.spec.load(self.weight, device, kernels)
        self.load_buffers(model)
        return model.eval()


def _learned_only_text(manifest: Manifest) -> bool:
    """A run that was given a chat template is taken to have chats in its text."""
    settings, is_built_in = manifest.settings, "objective" not in manifest.components
    is_pretraining = is_built_in and settings["objective"]["name"] == "pretrain"
    return is_pretraining and not settings["data"].get("chat_template")


class _CheckpointWeights(StoredWeights):
    def __init__(self, folder: Path, tensors: StoredTensors) -> None:
        self._folder, self._tensors = folder, tensors

    def read(self, name: str, shape: torch.Size, box: Box) -> Tensor:
        key = weight_key(name)
        if key + CODES in self._tensors:  # Readers other than a resume ask for the matrix itself.
            matrix = Quantized(self._tensors[key + CODES], self._tensors[key + SCALES])
            if matrix.shape == shape:
                return matrix.to(torch.float32)[box.slices]
        if key not in self._tensors or self._tensors.shape(key) != shape:
            raise CheckpointError(
                f"{self._folder} has no {name} of shape {list(shape)}. Use the model that it was "
                "trained with, and leave out other model settings."
            )
        values = self._tensors.read(key, box)
        return values.float() if values.is_floating_point() else values


class Checkpoint(ModelSource):
    """As a source it is a plain model, with any adapters merged into their weights."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, str(folder.absolute())
        self.manifest = Manifest.read(folder)
        settings: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.manifest.settings["model"].items()
        }
        lora_names = settings.keys() & {field.name for field in fields(LoraConfig)}
        self.lora = LoraConfig(**{name: settings.pop(name) for name in lora_names})
        refuse_unknown_settings(folder, settings, {field.name for field in fields(ModelConfig)})
        stored, length = ModelConfig(**settings), self.manifest.settings["data"]["max_seq_len"]
        self.model_config = replace(
            stored,
            trained_length=max(stored.trained_length or 0, length),
            is_base=_learned_only_text(self.manifest)
            and (stored.is_base or not self.manifest.settings["checkpoint"]["init_from"]),
        )
        self._users_spec: ModelSpec | None = None
        self.objective: str = self.manifest.settings["objective"]["name"]
        self.has_quantized_base = self.lora.quantize_base != "none"

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """Opens a checkpoint folder, or a run's newest valid checkpoint, for its weights alone."""
        return cls(newest_valid(candidates(path), weights_only=True))

    @property
    def spec(self) -> ModelSpec:
        self.require_spec()
        return self._users_spec or super().spec

    def require_spec(self) -> None:
        if (name := self.manifest.components.get("model")) and not self._users_spec:
            raise CheckpointError(
                f"{self.folder} holds a model of your own ({name}), and a checkpoint never imports "
                "code. Name its ModelSpec again: model=... in mindtrain.load or mindtrain.fit, or "
                "model.class_path in a config. generate, chat, eval and export run only the "
                "built-in GPT."
            )

    def use_spec(self, spec: ModelSpec) -> None:
        if "model" not in self.manifest.components:
            super().use_spec(spec)
        self._users_spec = spec.configured(self.model_config.vocab_size)

    @cached_property
    def state(self) -> StoredTensors:
        """All that a resume needs."""
        return self._open(self.manifest.files)

    @cached_property
    def _tensors(self) -> StoredTensors:
        """All but the optimizer's, whose files may have been deleted."""
        return self._open(name for name in self.manifest.files if not is_optimizer_file(name))

    def _open(self, names: Iterable[str]) -> StoredTensors:
        return StoredTensors(self.folder / name for name in names if name.endswith(".safetensors"))

    def state_of(self, owner: str) -> dict[str, Any]:
        """Returns the `state_dict` that the objective or a callback was saved with."""
        keys = (key for key in self._tensors if key.startswith(f"{owner}/"))
        path = self.folder / f"{owner}.json"
        values = json.loads(path.read_bytes()) if path.name in self.manifest.files else {}
        return values | {key.split("/", 1)[1]: self._tensors[key] for key in keys}

    def load_buffers(self, model: torch.nn.Module) -> None:
        for name, value in self.state_of("buffers").items():
            model.get_buffer(name).copy_(value)

    @cached_property
    def adapted(self) -> dict[str, Projections]:
        """The weights that have adapters, by name."""
        layers = adapted_layers(with_lora(self.spec, self.lora))
        return {f"{path}.weight": projections for path, projections in layers.items()}

    def stored(self, name: str) -> Tensor | None:
        return self._tensors.get(weight_key(name))

    def score_weight(self) -> Tensor | None:
        return None if (weight := self.stored(SCORE)) is None else weight.float()

    def reference_weights(self) -> WeightSource | None:
        """Returns the run's first weights, if it has kept them for a KL term."""
        if weight_key(reference_name("embedding")) not in self._tensors:
            return None
        return lambda name, shape: self.stored_weight(reference_name(name), shape)

    def factors_of(self, name: str) -> Callable[[str], Tensor | None]:
        return lambda factor: self.stored(f"{name.rpartition('.')[0]}.{factor}")

    @property
    def stored_weight(self) -> StoredWeights:
        """The weights as they were saved, with no adapter merged."""
        return _CheckpointWeights(self.folder, self._tensors)

    @property
    def weights(self) -> WeightSource:
        return self.weight if self.lora.is_enabled else self.stored_weight

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        projections, tensor = self.adapted.get(name), self.stored_weight(name, shape)
        if projections:
            a, b = joint_factors(projections, self.factors_of(name))
            tensor.addmm_(b, a, alpha=self.lora.scale)
        if (
            self.lora.is_enabled
            and (ids := self.lora.lora_token_ids)
            and name in ("embedding", "head")
        ):
            tensor[list(ids)] += self._tensors[weight_key(f"{name}_rows")]
        return tensor

    def base_and_adapter(self) -> tuple[WeightSource, Factors] | None:
        if not self.lora.is_enabled:
            return None
        layers = {name.removesuffix(".weight"): own for name, own in self.adapted.items()}
        factors = factors_by_matrix(layers, self.lora, self.stored, self.model_config.vocab_size)
        return self.stored_weight, factors

    def tokenizer(self, given: str | None = None) -> Tokenizer:
        own = load_tokenizer(self.folder)
        tokenizer = load_tokenizer(given) if given else own
        if tokenizer.sha256 != self.manifest.tokenizer_sha256:
            raise CheckpointError(
                f"{self.folder} was trained with tokenizer {self.manifest.tokenizer_sha256[:12]}, "
                f"but {given or 'the one in it'} is {tokenizer.sha256[:12]}. Leave out --tokenizer "
                "to use the checkpoint's own."
            )
        return tokenizer.with_ids_of(own) if tokenizer.chat_template else own
