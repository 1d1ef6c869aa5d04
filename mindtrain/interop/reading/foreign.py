"""A model in another project's layout."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mindtrain.checkpoint.source import ModelSource
from mindtrain.data.sources.files import name_some
from mindtrain.errors import CheckpointError
from mindtrain.interop.layouts import Layout, join_parts
from mindtrain.model.config import ModelConfig
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer

# Masks and tables that follow from the architecture, and the copy of a tied head.
_DERIVED = re.compile(
    r"(^|\.)(inv_freq|freqs_cos|freqs_sin|attn\.(masked_)?bias|tril|pos_idxs)$|^lm_head\.weight$"
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass
class ForeignModel(ModelSource):
    name: str
    model_config: ModelConfig
    layout: Layout
    tensors: Mapping[str, Tensor]
    own_tokenizer: str | None

    def __post_init__(self) -> None:
        parts = {part.name: part for some in self.layout.values() for part in some}
        unknown = [name for name in self.tensors if not (name in parts or _DERIVED.search(name))]
        if unknown:
            raise CheckpointError(
                f"{self.name} has tensors that mindtrain does not implement: "
                f"{name_some(unknown, len(unknown))}. It would not be the same model without them."
            )
        if missing := [name for name in parts if name not in self.tensors]:
            raise CheckpointError(
                f"{self.name} lacks {name_some(missing, len(missing))}. Give the whole model."
            )
        for name, part in parts.items():
            found, wanted = self.tensors[name], part.shape[:: -1 if part.transposed else 1]
            if found.shape != wanted or found.dtype not in _FLOATS:
                raise CheckpointError(
                    f"{self.name}: {name} is {found.dtype} {list(found.shape)}, where its "
                    f"architecture needs unquantized {list(wanted)}. Give the original weights."
                )

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        return join_parts(self.layout[name], self.tensors.__getitem__, shape)

    def tokenizer(self, given: str | None = None) -> Tokenizer:
        chosen = given or self.own_tokenizer
        if chosen is None:
            raise CheckpointError(
                f"{self.name} comes with no tokenizer. Name the one that it was trained with: "
                "--tokenizer FOLDER."
            )
        tokenizer = load_tokenizer(chosen)
        if tokenizer.vocab_size > self.model_config.vocab_size:
            raise CheckpointError(
                f"The tokenizer {chosen} has {tokenizer.vocab_size:,} tokens, and {self.name} "
                f"only {self.model_config.vocab_size:,}. Give the --tokenizer that it was trained "
                "with."
            )
        return tokenizer


def shares_head(tensors: Mapping[str, Tensor], embedding: str) -> bool:
    head = "lm_head.weight"
    return head not in tensors or (embedding in tensors and tensors[head].equal(tensors[embedding]))
