"""Taking a folder for a run, without overwriting another."""

import itertools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.config import LATEST
from mindtrain.checkpoint.folders import (
    CHECKPOINTS,
    CONFIG,
    candidates,
    choose_run_folder,
    newest_sound,
    saved_steps,
    step_folder,
)
from mindtrain.console import say
from mindtrain.errors import CheckpointError
from mindtrain.tracking.metrics_file import METRICS, restart_records
from mindtrain.training.config import SAVED_CONFIG_HEADER, Config

NATIVE_OPTIONS = "native_options.json"


@dataclass(frozen=True)
class RunFolder:
    path: Path
    resume_from: Path | None

    @classmethod
    def choose(cls, config: Config) -> "RunFolder":
        """Checks everything and changes nothing."""
        resume = config.checkpoint.resume
        path = choose_run_folder(config.checkpoint, config.model.preset)
        _require_writable(path)
        source = None
        if resume == LATEST and not saved_steps(path):
            say(f"There is no checkpoint in {path} to resume: starting from the beginning.")
        elif resume:
            choices = candidates(path if resume == LATEST else Path(resume))
            source = newest_sound(choices, weights_only=False)
        continuing = resume == LATEST or (source and _run_of(source) == path.resolve())
        if (path / CONFIG).exists() and not _is_saved_config(path / CONFIG):
            raise CheckpointError(
                f"{path} has a {CONFIG} of its own, which a run would replace. "
                "Choose another --out-dir."
            )
        if not continuing and any(
            (path / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS)
        ):
            raise CheckpointError(
                f"{path} already holds a run. Go on with it by a bare --resume, or choose another "
                "--out-dir."
            )
        return cls(path, source)

    def begin(self, config: Config, step: int, native_options: dict[str, Any]) -> None:
        """Leaves the folder as if the run had just reached `step`."""
        self.path.mkdir(parents=True, exist_ok=True)
        for later in saved_steps(self.path):
            if later > step:
                _set_aside(step_folder(self.path, later))
        partial = self.path / f".{CONFIG}.partial"
        partial.write_text(config.to_yaml(), encoding="utf-8")
        partial.replace(self.path / CONFIG)
        (self.path / NATIVE_OPTIONS).write_text(json.dumps(native_options, indent=2) + "\n")
        history = _run_of(self.resume_from) if self.resume_from else None
        restart_records(self.path, history or self.path, step)


def _run_of(checkpoint: Path) -> Path | None:
    parent = checkpoint.absolute().parent
    return parent.parent.resolve() if parent.name == CHECKPOINTS else None


def _is_saved_config(path: Path) -> bool:
    return SAVED_CONFIG_HEADER.split(".")[0].encode() in path.read_bytes()


def _require_writable(path: Path) -> None:
    existing = next(folder for folder in (path, *path.absolute().parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise CheckpointError(
            f"{existing} is not a folder that can be written to. Choose another --out-dir."
        )


def _set_aside(checkpoint: Path) -> None:
    names = (checkpoint.with_name(f"set-aside-{n}-{checkpoint.name}") for n in itertools.count(1))
    target = next(name for name in names if not name.exists())
    checkpoint.rename(target)
    say(f"{checkpoint.name} is later than the step resumed from: kept as {target}.")
