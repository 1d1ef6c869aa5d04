"""Folders that are built once, named by what went into them, and appear whole or not at all."""

import functools
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import filelock

from mindtrain import console
from mindtrain.data.paths import expand_home
from mindtrain.errors import DataError

# File systems round their times, some to two seconds: a fresher file may change unseen.
_SETTLED_NS = 3 * 10**9


def cache_root(cache_dir: str | None) -> Path:
    return expand_home(cache_dir or os.environ.get("MINDTRAIN_CACHE") or "~/.cache/mindtrain")


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    stat = path.stat()
    if time.time_ns() - stat.st_ctime_ns < _SETTLED_NS:
        return _read_sha256(path)
    version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return _remembered_sha256(path.absolute(), version)


@functools.cache
def _remembered_sha256(path: Path, version: tuple[int, ...]) -> str:
    return _read_sha256(path)


def _read_sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def build_once(parent: Path, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for `key`. If it is missing, one process calls `build` and the others wait."""
    folder = parent / key[:32]
    try:
        if not folder.is_dir():
            parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder.with_suffix(".lock"))
            _acquire(lock, folder)
            try:
                if not folder.is_dir():
                    _build_atomically(folder, build)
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


def _build_atomically(folder: Path, build: Callable[[Path], object]) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    try:
        build(partial)
        for file in partial.iterdir():
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
