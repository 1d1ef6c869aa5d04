"""Opens the model that the user names."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from mindtrain.checkpoint import manifest
from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.errors import CheckpointError
from mindtrain.hub import is_hub_name
from mindtrain.interop.reading.foreign import say_once
from mindtrain.interop.reading.hugging_face import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    download,
    has_weights,
    read_architecture,
    read_folder,
)
from mindtrain.interop.reading.peft import AdaptedModel
from mindtrain.interop.reading.state_files import read_state_file
from mindtrain.paths import expand_home, suggest_path

_PART_OF_A_FOLDER = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+|\.rank-\d+)?\.(safetensors|bin)|.*\.json"
)
_MOST_ADAPTERS = 8
_needs_weights = ContextVar("needs_weights", default=True)


@contextmanager
def without_weights() -> Iterator[None]:
    """Meanwhile a Hugging Face model needs only its config.json, and no weights are fetched."""
    token = _needs_weights.set(False)
    try:
        yield
    finally:
        _needs_weights.reset(token)


def open_source(name: str, adapters: int = 0) -> ModelSource:
    """Takes a run, a checkpoint, a Hugging Face or PEFT folder or hub name, or a foreign file.

    `adapters` counts those that are being opened on top of it.
    """
    path = expand_home(name)
    if path.is_file():
        beside_config = _PART_OF_A_FOLDER.fullmatch(path.name) and any(
            (path.parent / file).exists() for file in (CONFIG, ADAPTER_CONFIG, manifest.FILE_NAME)
        )
        return open_source(str(path.parent), adapters) if beside_config else read_state_file(path)
    is_ours = (path / manifest.FILE_NAME).exists()
    if _has_adapter(path) or ((path / CONFIG).is_file() and not is_ours):
        return _open_folder(path, str(path.absolute()), adapters)
    if not path.exists() and "/" in name and path.parts[0] != "runs" and is_hub_name(name):
        return _open_folder(download(name, _needs_weights.get()), name, adapters)
    if not path.exists() and is_hub_name(name):
        hint = suggest_path(path) or " A model on the hub is named OWNER/NAME."
        raise CheckpointError(f"{path} does not exist.{hint}")
    return Checkpoint.find(path)


def _has_adapter(folder: Path) -> bool:
    return any((folder / file).exists() for file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS))


def _open_folder(folder: Path, name: str, adapters: int) -> ModelSource:
    if not _has_adapter(folder):
        return (read_folder if _needs_weights.get() else read_architecture)(folder, name)
    if adapters == _MOST_ADAPTERS:
        raise CheckpointError(f"more than {_MOST_ADAPTERS} adapters name each other as their base.")
    model = AdaptedModel(folder, name, functools.partial(_open_base, folder, name, adapters + 1))
    base = "the model beside it" if model.base.name == name else model.base.name
    say_once(f"Merging the adapter in {name} into {base}.")
    return model


def _open_base(folder: Path, name: str, adapters: int, base: str | None) -> ModelSource:
    """As in transformers, a model in the adapter's own folder comes before the one it names."""
    if (folder / manifest.FILE_NAME).exists():
        return Checkpoint.find(folder)
    if has_weights(folder):
        return read_folder(folder, name)
    cure = f"Set base_model_name_or_path in its {ADAPTER_CONFIG}, or put the base in its folder."
    if not base:
        raise CheckpointError(f"The adapter {name} names no base model. {cure}")
    # A relative path starts where the adapter was trained, which is most often above it.
    places = (place / base for place in (Path(), *folder.absolute().parents))
    try:
        return open_source(str(next((p for p in places if p.exists()), base)), adapters)
    except CheckpointError as error:
        if adapters > 1:
            raise
        raise CheckpointError(f"The base of the adapter {name} fails: {error} {cure}") from None
