"""Folders that are built once, named by what went into them, and appear whole or not at all."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock

from mindtrain import console
from mindtrain.errors import DataError
from mindtrain.paths import expand_home

# File systems round their times, some to two seconds: a fresher file may change unseen.
_SETTLED_NS = 3 * 10**9
_WORTH_REMEMBERING = 2**22


def cache_root(cache_dir: str | None) -> Path:
    return expand_home(cache_dir or os.environ.get("MINDTRAIN_CACHE") or "~/.cache/mindtrain")


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_sha256(path: Path, cache: Path) -> str:
    """Remembered for large files. No write, and no setting of its date, leaves a file's ctime."""
    stat = path.stat()
    settled = time.time_ns() - max(stat.st_ctime_ns, stat.st_mtime_ns) > _SETTLED_NS
    if not settled or stat.st_size < _WORTH_REMEMBERING or os.name == "nt":  # there it is birth
        return _read_sha256(path)
    version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = cache / "hashes" / hash_of(str(path.resolve()), version)[:32]
    with suppress(OSError):
        if len(digest := note.read_text()) == 64:
            return digest
    digest = _read_sha256(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _read_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def build_once(
    parent: Path, key: str, build: Callable[[Path], object], resumable: bool = False
) -> Path:
    """The folder for `key`. If it is missing, one process calls `build` and the others wait.

    A `resumable` build finds what an interrupted one left.
    """
    folder = parent / key[:32]
    try:
        if not folder.is_dir():
            parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder.with_suffix(".lock"))
            _acquire(lock, folder)
            try:
                if not folder.is_dir():
                    _build_atomically(folder, build, resumable)
            finally:
                lock.release()
    except OSError as error:
        raise DataError(
            f"Cannot build {folder}: {error}. If the cache is full or read-only, choose another "
            "with --data.cache-dir or $MINDTRAIN_CACHE."
        ) from None
    return folder


def _acquire(lock: filelock.BaseFileLock, folder: Path) -> None:
    try:
        lock.acquire(timeout=2)
    except filelock.Timeout:
        console.say(f"Waiting for another process that is building {folder}.")
        lock.acquire()


def _build_atomically(folder: Path, build: Callable[[Path], object], resumable: bool) -> None:
    partial = folder.with_suffix(".partial")
    if not resumable:
        shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(exist_ok=True)
    try:
        build(partial)
    except DataError as error:
        # Unless a read failed, the files must change, and this folder's name will not be theirs.
        if not isinstance(error.__cause__, OSError):
            shutil.rmtree(partial, ignore_errors=True)
        raise
    for file in partial.iterdir():
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    partial.rename(folder)
