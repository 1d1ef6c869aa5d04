"""Saving a checkpoint so that it either exists whole or does not exist."""

import dataclasses
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from mindtrain.checkpoint.folders import CHECKPOINTS, CONFIG, saved_steps, step_folder
from mindtrain.checkpoint.manifest import Manifest, file_hash
from mindtrain.checkpoint.tensors import write_tensors
from mindtrain.errors import CheckpointError
from mindtrain.tokenizer.base import Tokenizer

# A parameter has three optimizer tensors, and a block fewer than 20 parameters.
_TENSORS_PER_BLOCK = 64


def save_checkpoint(
    run: Path,
    manifest: Manifest,
    config_yaml: str,
    tokenizer: Tokenizer,
    state: Iterable[tuple[str, Tensor]],
) -> Path:
    final = step_folder(run, manifest.position.step)
    partial = final.with_name(f".{final.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        blocks = manifest.settings["model"]["num_layers"]
        write_tensors(partial, state, at_most=_TENSORS_PER_BLOCK * (blocks + 1))
        tokenizer.save(partial)
        (partial / CONFIG).write_text(config_yaml, encoding="utf-8")
        hashes = {path.name: file_hash(path) for path in sorted(partial.iterdir())}
        dataclasses.replace(manifest, files=hashes).write(partial)
        for path in (*partial.iterdir(), partial):
            _sync(path)
        partial.rename(final)
        _sync(final.parent)
    except OSError as error:
        raise CheckpointError(
            f"Could not save {final}: {error.strerror or error}. Earlier checkpoints are intact: "
            "put that right, then run again with --resume."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def remove_old_checkpoints(run: Path, keep_last: int) -> None:
    for step in saved_steps(run)[:-keep_last] if keep_last else []:
        folder = step_folder(run, step)
        # Renamed first, so that a kill leaves no half of a checkpoint under a real name.
        folder.rename(folder.with_name(f".{folder.name}.old.partial"))
    for leftover in (run / CHECKPOINTS).glob(".step-*.partial"):
        shutil.rmtree(leftover)


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
