"""An opened checkpoint."""

from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mindtrain.checkpoint import keys
from mindtrain.checkpoint.folders import candidates, newest_sound
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.checkpoint.tensors import StoredTensors
from mindtrain.data.tokenizer import Tokenizer, load_tokenizer
from mindtrain.errors import CheckpointError
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt import GPT
from mindtrain.model.weights import load_model


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest.read(folder)
        self.model_config = ModelConfig(**self.manifest.settings["model"])

    @classmethod
    def find(cls, path: str | Path) -> "Checkpoint":
        """For its weights: a checkpoint folder, or the newest sound one of a run."""
        return cls(newest_sound(candidates(Path(path).expanduser()), weights_only=True))

    @cached_property
    def state(self) -> StoredTensors:
        return StoredTensors(self.folder.glob("*.safetensors"))

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        tensor = self.state.get(keys.weight(name))
        if tensor is None or tensor.shape != shape:
            raise CheckpointError(
                f"{self.folder} has no {name} of shape {list(shape)}. Leave out the model settings "
                "to use the checkpoint's."
            )
        return tensor

    def model(self, device: torch.device | str = "cpu") -> GPT:
        return load_model(self.model_config, self.weight, device).eval()

    def tokenizer(self, given: str | Path | None = None) -> Tokenizer:
        """Its own. One that is given must be the same."""
        tokenizer = load_tokenizer(given or self.folder)
        if tokenizer.sha256 != self.manifest.tokenizer_sha256:
            raise CheckpointError(
                f"{self.folder} was trained with tokenizer {self.manifest.tokenizer_sha256[:12]}, "
                f"but {given or 'the one in it'} is {tokenizer.sha256[:12]}. Leave out --tokenizer "
                "to use the checkpoint's own."
            )
        return tokenizer
