"""The tensors in another project's files, and the model that they make."""

import functools
import pickle
import re
import zipfile
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mindtrain.checkpoint.reading import ModelSource
from mindtrain.console import say
from mindtrain.data.sources.files import format_examples
from mindtrain.errors import CheckpointError
from mindtrain.interop.layouts import Layout, join_parts
from mindtrain.model.config import ModelConfig
from mindtrain.tokenizer.base import JSON_FILE, MODEL_FILE, Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer, with_model_ids

# These masks and tables follow from the architecture, and a tied head may be stored as a copy.
_DERIVED = re.compile(
    r"(^|\.)(inv_freq|freqs_cos|freqs_sin|attn\.(masked_)?bias|tril|pos_idxs)$|^lm_head\.weight$"
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # DDP and torch.compile add these.
say_once = functools.cache(say)  # A run opens its model more than once.


class Tensors(UserDict[str, Any]):
    """The tensors of some files. Each safetensors entry is mapped only while it is in use."""

    def __init__(self, paths: Iterable[Path]) -> None:
        super().__init__()
        for path in paths:
            if path.suffix.lower() != ".safetensors":
                self.update(_load_state_dict(path))
                continue
            try:
                with safe_open(path, framework="pt") as file:
                    self.update({key: (path, key) for key in file.keys()})  # noqa: SIM118
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"Cannot read {path} ({error}). Copy it again.") from None

    def __getitem__(self, name: str) -> Tensor:
        if isinstance(entry := self.data[name], Tensor):
            return entry
        with safe_open(entry[0], framework="pt") as file:
            return file.get_tensor(entry[1])

    def keep_text_model(self, text_name: Callable[[str], str | None], source: str) -> None:
        count = len(self)
        self.data = {new: entry for old, entry in self.data.items() if (new := text_name(old))}
        if len(self) < count:
            say_once(f"Reading only the text model of {source}, without its part for images.")


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise anything.
        wanted = re.search(r"GLOBAL (\S+)", str(error))
        if wanted and isinstance(error, pickle.UnpicklingError):
            raise CheckpointError(
                f"{path} would run {wanted[1]}, and no code from a file is run. Where you trust "
                "it, save its state_dict alone, and give that."
            ) from None
        raise CheckpointError(
            f"{path} is not a whole PyTorch weights file. Copy it again, or name a run folder, a "
            "Hugging Face folder, or a MiniMind or train-llm-from-scratch file."
        ) from None
    for key in ("model_state_dict", "model"):  # A training checkpoint has the weights under a key.
        state = state.get(key, state) if isinstance(state, dict) else state
    is_state = isinstance(state, dict) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    )
    if not is_state:
        raise CheckpointError(
            f"{path} holds no state dict. Save model.state_dict(), and give that."
        )
    return {_WRAPPERS.sub("", name): value for name, value in state.items()}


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
                f"{format_examples(unknown)}. It would not be the same model without them."
            )
        if missing := [name for name in parts if name not in self.tensors]:
            raise CheckpointError(
                f"{self.name} lacks {format_examples(missing)}. Give the whole model."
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
        tokenizer = tokenizer_for(self, chosen)
        if given and self.own_tokenizer:
            return with_model_ids(tokenizer, Path(self.own_tokenizer))
        return tokenizer


def tokenizer_for(source: ModelSource, name: str) -> Tokenizer:
    tokenizer, size = load_tokenizer(name), source.model_config.vocab_size
    # Gemma 3's text models have no embedding for their tokenizer's last token.
    if any(
        tokenizer.spelling(i) != "<image_soft_token>" for i in range(size, tokenizer.vocab_size)
    ):
        raise CheckpointError(
            f"The tokenizer {name} has {tokenizer.vocab_size:,} tokens, and {source.name} only "
            f"{size:,}. Give the --tokenizer that it was trained with."
        )
    return tokenizer


def shares_head(tensors: Mapping[str, Tensor], embedding: str) -> bool:
    head = "lm_head.weight"
    return head not in tensors or (embedding in tensors and tensors[head].equal(tensors[embedding]))


def tokenizer_in(folder: Path) -> str | None:
    has_one = any((folder / file).exists() for file in (JSON_FILE, MODEL_FILE))
    return str(folder) if has_one else None
