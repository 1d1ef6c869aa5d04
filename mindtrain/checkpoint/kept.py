"""The checkpoints that a run keeps by name, such as its best and the last before its decay."""

import itertools
import json
import os
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.folders import CHECKPOINTS
from mindtrain.paths import fsync

_SCORE = "score.json"


def put(complete: Path, target: Path, score: dict[str, Any] | None = None) -> None:
    """Moves a complete checkpoint to `target`, in place of the one that is there."""
    if score:
        (complete / _SCORE).write_text(json.dumps(score), encoding="utf-8")
        fsync(complete / _SCORE)
    target.parent.mkdir(exist_ok=True)
    if target.exists():
        target.rename(_replaced(target))
    complete.rename(target)
    fsync(target.parent)
    shutil.rmtree(_replaced(target), ignore_errors=True)


def link(
    source: Path,
    run: Path,
    target: Path,
    score: dict[str, Any] | None = None,
    weights_only: bool = False,
) -> None:
    """Makes `target` a second checkpoint with the same files, which takes no more disk."""
    folder = run / CHECKPOINTS / f".step-{target.name}.{uuid.uuid4().hex[:12]}.partial"
    try:
        ignored = shutil.ignore_patterns(_SCORE, *(["optimizer.*"] if weights_only else []))
        shutil.copytree(source, folder, ignore=ignored, copy_function=_link_or_copy)
        put(folder, target, score)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def recover(target: Path) -> None:
    """Puts right a replacement that a kill has cut short."""
    if _replaced(target).exists() and not target.exists():
        _replaced(target).rename(target)
    shutil.rmtree(_replaced(target), ignore_errors=True)


def set_aside(target: Path) -> Path:
    names = (target.with_name(f"set-aside-{n}-{target.name}") for n in itertools.count(1))
    return target.rename(next(name for name in names if not name.exists()))


def read_score(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / _SCORE).read_bytes()))
    return {}


def _replaced(target: Path) -> Path:
    return target.with_name(f".{target.name}.replaced")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # FAT and many network file systems have no hard links.
        shutil.copy(source, target)
        fsync(Path(target))
