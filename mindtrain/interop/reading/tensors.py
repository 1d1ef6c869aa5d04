"""A foreign file's tensors, by name."""

import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mindtrain.errors import CheckpointError

_WRAPPERS = re.compile(r"(?<![^.])(?:module|_orig_mod)\.")  # of DDP and torch.compile


class Tensors(Mapping[str, Tensor]):
    """Mapped, not read, so that asking for a shape costs nothing."""

    def __init__(self, loaded: Mapping[str, Tensor] | None = None) -> None:
        self._tensors = {_WRAPPERS.sub("", name): value for name, value in (loaded or {}).items()}
        self._files: dict[str, Path] = {}

    @classmethod
    def of_files(cls, paths: Iterable[Path]) -> "Tensors":
        result = cls()
        for path in paths:
            if path.suffix.lower() != ".safetensors":
                result._tensors |= cls(only_tensors(path, load_pickle(path)))._tensors
                continue
            try:
                with safe_open(path, framework="pt") as file:
                    result._files |= dict.fromkeys(file.keys(), path)
            except (SafetensorError, OSError) as error:
                raise CheckpointError(f"Cannot read {path} ({error}). Copy it again.") from None
        return result

    def __getitem__(self, name: str) -> Tensor:
        if name in self._tensors:
            return self._tensors[name]
        with safe_open(self._files[name], framework="pt") as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors or name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter({**self._tensors, **self._files})

    def __len__(self) -> int:
        return len(self._tensors) + len(self._files)


def load_pickle(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise anything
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


def only_tensors(path: Path, state: Any) -> dict[str, Tensor]:
    is_state = isinstance(state, dict) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    )
    if not is_state:
        raise CheckpointError(
            f"{path} holds no state dict. Save model.state_dict(), and give that."
        )
    return state
