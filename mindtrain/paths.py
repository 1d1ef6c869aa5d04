"""Helpers for paths and files: suggestions for a mistyped one, hashing and syncing."""

import hashlib
import os
from pathlib import Path

from mindtrain.errors import correct_typo


def expand_home(path: str | Path) -> Path:
    # Path.expanduser raises for names such as ~notes.txt.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def suggest_path(missing: Path) -> str:
    """Returns a "did you mean" sentence for the first missing part of the path, or nothing."""
    wrong = missing
    try:
        while wrong != wrong.parent and not wrong.parent.exists():
            wrong = wrong.parent
        neighbours = sorted(wrong.parent.iterdir())
    except OSError:
        return ""
    names = {entry.stem: entry for entry in neighbours}  # The ending may have been left out.
    names |= {entry.name: entry for entry in neighbours}
    meant = correct_typo(wrong.name, names)
    return f" Did you mean {names[meant] / missing.relative_to(wrong)}?" if meant else ""


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fsync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
