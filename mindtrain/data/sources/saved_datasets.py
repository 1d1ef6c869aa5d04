"""Which files are the data in a folder that `save_to_disk` of Hugging Face's `datasets` wrote."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mindtrain.errors import DataError

_STATE_FILE, _SPLITS_FILE = "state.json", "dataset_dict.json"
_MAX_STATE_BYTES = 2**24
_HELD_OUT = re.compile(r"(^|[\W_])(test|val|valid|validation|dev|eval)($|[\W_\d])", re.IGNORECASE)


class Store(NamedTuple):
    """Where the files are: on this disk, unless a repository on the hub gives its own two."""

    exists: Callable[[Path], bool] = Path.is_file
    local_copy: Callable[[Path], Path] = Path


def unused_files(files: list[Path], store: Store, held_out: bool) -> Iterator[tuple[Path, str]]:
    """Yields each with the reason. `held_out` chooses the test splits in place of the others."""
    folders = {f.parent for f in files if f.suffix == ".arrow" or f.name == _STATE_FILE}
    shards = {folder: names for folder in sorted(folders) if (names := _shards(folder, store))}
    splits = {folder for folder in shards if store.exists(folder.parent / _SPLITS_FILE)}
    wanted = {split for split in splits if bool(_HELD_OUT.search(split.name)) == held_out}
    # A split that is named by itself is used, whatever it is called.
    others = {split for split in splits - wanted if any(s.parent == split.parent for s in wanted)}
    for file in files:
        if file.parent not in shards:
            continue
        if file.name == _STATE_FILE:
            yield file, "not data"
        elif file.suffix == ".arrow" and file.name not in shards[file.parent]:
            yield file, f"not listed in {_STATE_FILE}"  # Saving again leaves the old shards.
        elif file.parent in others:
            yield file, "a training split" if held_out else "a held-out split, for --val-data"


def _shards(folder: Path, store: Store) -> set[str]:
    state: Any = None
    names: set[str] = set()
    if store.exists(folder / _STATE_FILE):
        with (
            store.local_copy(folder / _STATE_FILE).open("rb") as file,
            suppress(ValueError, KeyError, TypeError, RecursionError),  # It is something else.
        ):
            state = json.loads(file.read(_MAX_STATE_BYTES))
            names = {str(entry["filename"]) for entry in state["_data_files"]}
    if missing := sorted(name for name in names if not store.exists(folder / name)):
        raise DataError(f"{folder / missing[0]} is missing. Save or copy the data set again.")
    if names and state.get("_indices_data_files"):
        raise DataError(
            f"{folder} keeps its choice of rows in a separate file, as `datasets` 1.x did. Load "
            "it, call flatten_indices(), and save it again."
        )
    return names
