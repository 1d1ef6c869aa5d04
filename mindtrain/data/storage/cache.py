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
from mindtrain.paths import expand_home, file_hash, fsync

# File systems round their times, some to two seconds: a fresher file may change unseen.
_SETTLED_NS = 3 * 10**9
_MIN_REMEMBERED_BYTES = 2**22
_SIZES = ".sizes.json"  # of a finished folder's files


def cache_root(cache_dir: str | None) -> Path:
    return expand_home(cache_dir or os.environ.get("MINDTRAIN_CACHE") or "~/.cache/mindtrain")


def hash_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_sha256(path: Path, cache: Path) -> str:
    """A large file's hash is remembered until its ctime changes, which every edit causes."""
    stat = path.stat()
    settled = time.time_ns() - max(stat.st_ctime_ns, stat.st_mtime_ns) > _SETTLED_NS
    # On Windows the ctime is the time of creation, so it shows no edit.
    if not settled or stat.st_size < _MIN_REMEMBERED_BYTES or os.name == "nt":
        return file_hash(path)
    version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    note = cache / "hashes" / hash_of(str(path.resolve()), version)[:32]
    with suppress(OSError):
        if len(digest := note.read_text()) == 64:
            return digest
    digest = file_hash(path)
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def build_once(
    parent: Path, key: str, build: Callable[[Path], object], resumable: bool = False
) -> Path:
    """Returns the folder for `key`. If any of it is missing, one process builds it.

    The others wait. A `resumable` build finds what an interrupted one left.
    """
    folder = parent / key[:32]
    try:
        if not _is_whole(folder):
            parent.mkdir(parents=True, exist_ok=True)
            with _acquire_lock(folder):
                if not _is_whole(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                    _build_atomically(folder, build, resumable)
    except OSError as error:
        raise DataError(
            f"Cannot build {folder}: {error}. If the cache is full or read-only, choose another "
            "with --data.cache-dir or $MINDTRAIN_CACHE."
        ) from None
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        if not (folder / _SIZES).exists():  # Older releases listed nothing.
            return any(_file_sizes(folder).values())
        sizes = json.loads((folder / _SIZES).read_bytes())
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError):
        return False


def _file_sizes(folder: Path) -> dict[str, int]:
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}


def _acquire_lock(folder: Path) -> filelock.AcquireReturnProxy:
    lock = filelock.FileLock(folder.with_suffix(".lock"))
    try:
        return lock.acquire(timeout=2)
    except filelock.Timeout:
        console.say(f"Waiting for another process that is building {folder}.")
        return lock.acquire()


def _build_atomically(folder: Path, build: Callable[[Path], object], resumable: bool) -> None:
    partial = folder.with_suffix(".partial")
    if not resumable:
        shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(exist_ok=True)
    (partial / _SIZES).unlink(missing_ok=True)
    try:
        build(partial)
    except DataError as error:
        # Only a failed read is worth resuming. Other errors need an edit, which changes the key.
        if not isinstance(error.__cause__, OSError):
            shutil.rmtree(partial, ignore_errors=True)
        raise
    (partial / _SIZES).write_text(json.dumps(_file_sizes(partial)))
    for file in partial.rglob("*"):
        fsync(file)
    partial.rename(folder)
