"""An opened checkpoint."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mindtrain.checkpoint import keys
from mindtrain.checkpoint.folders import candidates, newest_sound
from mindtrain.checkpoint.manifest import Manifest, refuse_unknown_settings
from mindtrain.checkpoint.source import ModelSource
from mindtrain.checkpoint.tensors import StoredTensors
from mindtrain.errors import CheckpointError
from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import Parts, joint_factors
from mindtrain.model.matrices import adapted_matrices
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer


class Checkpoint(ModelSource):
    """As a source it is a plain model, with any adapters merged into their weights."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, str(folder.absolute())
        self.manifest = Manifest.read(folder)
        settings = self.manifest.settings["model"]
        refuse_unknown_settings(folder, settings, {field.name for field in fields(ModelConfig)})
        self.stored_config = stored = ModelConfig(**settings)
        self.model_config = replace(
            stored,
            lora_rank=0,
            lora_alpha=None,
            lora_targets=(),
            trained_length=max(
                stored.trained_length or 0, self.manifest.settings["data"]["max_seq_len"]
            ),
        )

    @classmethod
    def find(cls, path: Path) -> "Checkpoint":
        """For its weights: a checkpoint folder, or the newest sound one of a run."""
        return cls(newest_sound(candidates(path), weights_only=True))

    @cached_property
    def state(self) -> StoredTensors:
        return StoredTensors(self.folder.glob("*.safetensors"))

    @cached_property
    def adapted(self) -> dict[str, Parts]:
        return adapted_matrices(self.stored_config) if self.stored_config.lora_rank else {}

    def factors_of(self, name: str) -> Callable[[str], Tensor | None]:
        return lambda factor: self.state.get(keys.weight(name.removesuffix("weight") + factor))

    def stored_weight(self, name: str, shape: torch.Size) -> Tensor:
        tensor = self.state.get(keys.weight(name))
        if tensor is None or tensor.shape != shape:
            raise CheckpointError(
                f"{self.folder} has no {name} of shape {list(shape)}. Leave out the model settings "
                "to use the checkpoint's."
            )
        return tensor

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        tensor = self.stored_weight(name, shape)
        if name in self.adapted:
            a, b = joint_factors(self.adapted[name], self.factors_of(name))
            tensor.addmm_(b, a, alpha=self.stored_config.lora_scale)
        return tensor

    def tokenizer(self, given: str | None = None) -> Tokenizer:
        """Its own. One that is given must be the same."""
        own = load_tokenizer(self.folder)
        tokenizer = load_tokenizer(given) if given else own
        if tokenizer.sha256 != self.manifest.tokenizer_sha256:
            raise CheckpointError(
                f"{self.folder} was trained with tokenizer {self.manifest.tokenizer_sha256[:12]}, "
                f"but {given or 'the one in it'} is {tokenizer.sha256[:12]}. Leave out --tokenizer "
                "to use the checkpoint's own."
            )
        return tokenizer if tokenizer.chat_template else own
