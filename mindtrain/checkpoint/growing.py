"""A stored model with rows for tokens that were added to its tokenizer."""

from dataclasses import replace

import torch
from torch import Tensor

from mindtrain.checkpoint.reading import ModelSource
from mindtrain.model.config import pad_to_tile
from mindtrain.tokenizer.base import Tokenizer

_BY_TOKEN = ("embedding", "head", "head_bias")


class GrownModel(ModelSource):
    """A new token's row is the mean of the known ones, so it takes next to no probability away."""

    def __init__(self, base: ModelSource, known_tokens: int, tokenizer: Tokenizer) -> None:
        self._base, self._known, self._tokenizer = base, known_tokens, tokenizer
        self.name, self.model_config = base.name, base.model_config
        if tokenizer.vocab_size > base.model_config.vocab_size:  # Else its spare rows will do.
            size = pad_to_tile(tokenizer.vocab_size)
            self.model_config = replace(base.model_config, vocab_size=size)

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        if name not in _BY_TOKEN:
            return self._base.weight(name, shape)
        known = self._base.weight(name, self._base.spec.parameters[name].shape)[: self._known]
        return torch.cat((known, known.mean(dim=0).expand(shape[0] - len(known), *shape[1:])))

    def tokenizer(self, given: str | None = None) -> Tokenizer:
        return self._tokenizer
