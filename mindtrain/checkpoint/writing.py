"""Saving a checkpoint so that it either exists whole or does not exist."""

import dataclasses
import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from mindtrain.checkpoint.folders import CHECKPOINTS, CONFIG, saved_steps, step_folder
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.checkpoint.tensors import write_tensors
from mindtrain.errors import CheckpointError
from mindtrain.paths import file_hash, fsync
from mindtrain.tokenizer.base import Tokenizer


def copy_state(owner: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Copies the `state_dict` of an objective or a callback, and checks that it can be saved."""
    copied = {}
    for key, value in state.items():
        try:
            if not isinstance(key, str):
                raise TypeError("the key is no string")
            if isinstance(value, Tensor):
                copied[key] = value.detach().cpu().contiguous().clone()
            else:
                copied[key] = json.loads(json.dumps(value))
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"Cannot save {key!r} of {owner}: {error}. Return only tensors and JSON values, "
                "with each tensor under a key of its own, and not inside a list or a dict."
            ) from None
    return copied


def save_checkpoint(
    run: Path,
    manifest: Manifest,
    config_yaml: str,
    tokenizer: Tokenizer,
    parameter_names: Iterable[str],
    state: Iterable[tuple[str, Tensor]],
    other_states: Mapping[str, Mapping[str, Any]],
) -> Path:
    final = step_folder(run, manifest.position.step)
    partial = final.with_name(f".{final.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write_tensors(partial, state, parameter_names)
        for owner, values in other_states.items():
            if tensors := {k: v for k, v in values.items() if isinstance(v, Tensor)}:
                (partial / f"{owner}.safetensors").write_bytes(safetensors.torch.save(tensors))
            if rest := {k: v for k, v in values.items() if k not in tensors}:
                (partial / f"{owner}.json").write_text(json.dumps(rest), encoding="utf-8")
        tokenizer.save(partial)
        (partial / CONFIG).write_text(config_yaml, encoding="utf-8")
        hashes = {path.name: file_hash(path) for path in sorted(partial.iterdir())}
        dataclasses.replace(manifest, files=hashes).write(partial)
        for path in (*partial.iterdir(), partial):
            fsync(path)
        partial.rename(final)
        fsync(final.parent)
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
