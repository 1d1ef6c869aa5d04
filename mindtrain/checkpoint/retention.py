"""Removing old checkpoints, and what a killed run has left."""

import shutil
from contextlib import suppress
from pathlib import Path

from mindtrain.checkpoint.folders import CHECKPOINTS, saved_steps, step_folder
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.errors import CheckpointError


def remove_old_checkpoints(run: Path, keep_last: int, last_good: int | None = None) -> None:
    """A temporary one stays while it is the newest, or while too few others exist."""
    steps = saved_steps(run)
    lasting = [step for step in steps if not _is_temporary(step_folder(run, step))]
    kept = {last_good, *lasting[-keep_last:], *steps[-max(1, keep_last - len(lasting)) :]}
    for folder in (step_folder(run, step) for step in steps if step not in kept):
        # Renamed first, so that a kill leaves no half of a checkpoint under a real name.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old.partial")))


def remove_leftovers(run: Path) -> None:
    for leftover in (*(run / CHECKPOINTS).glob(".step-*.partial"), *run.glob(".probe.*.partial")):
        shutil.rmtree(leftover, ignore_errors=True)


def _is_temporary(folder: Path) -> bool:
    with suppress(CheckpointError):
        return Manifest.read(folder).is_temporary
    return False
