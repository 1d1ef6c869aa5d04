"""A model's weights and tokenizer, wherever they are kept."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt import GPT
from mindtrain.model.weights import load_model
from mindtrain.tokenizer.base import Tokenizer


class ModelSource(ABC):
    name: str  # opens it again, from any folder
    model_config: ModelConfig

    @abstractmethod
    def weight(self, name: str, shape: torch.Size) -> Tensor:
        """A fresh fp32 tensor on the CPU, by our name for it."""

    @abstractmethod
    def tokenizer(self, given: str | None = None) -> Tokenizer:
        """Its own, or one that the user gives. One that cannot be the model's is refused."""

    def model(self, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> GPT:
        def weight(name: str, shape: torch.Size) -> Tensor:
            # Rounding a router would change which experts it chooses.
            return self.weight(name, shape).to(torch.float32 if name.endswith("router") else dtype)

        return load_model(self.model_config, weight, device).eval()
