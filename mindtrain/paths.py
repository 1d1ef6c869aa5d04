"""Helpers for paths and files: suggestions for a mistyped one, hashing and syncing."""

import difflib
import hashlib
import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    # Path.expanduser raises for names such as ~notes.txt.
    return Path(os.path.expanduser(path))  # noqa: PTH111


def suggest_path(missing: Path) -> str:
    """Returns a "did you mean" sentence for the first missing part of the path, or nothing."""
    wrong = missing
    try:
        while wrong != wrong.parent and not wrong.parent.exists():
            wrong = wrong.parent
        neighbours = {entry.name.lower(): entry for entry in wrong.parent.iterdir()}
    except OSError:
        return ""
    # Names alone are compared: a long common folder would make any two paths look alike.
    close = difflib.get_close_matches(wrong.name.lower(), neighbours, n=1)
    return f" Did you mean {neighbours[close[0]] / missing.relative_to(wrong)}?" if close else ""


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
