"""Taking a folder for a run, without overwriting another."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from mindtrain.checkpoint import kept, manifest
from mindtrain.checkpoint.config import LATEST, CheckpointConfig
from mindtrain.checkpoint.folders import (
    BEFORE_DECAY,
    BEST,
    CHECKPOINTS,
    CONFIG,
    KEPT,
    LOCK,
    Ranks,
    candidates,
    choose_run_folder,
    has_saved_config,
    is_only_scored,
    newest_valid,
    run_of,
    saved_steps,
    step_folder,
)
from mindtrain.checkpoint.retention import remove_leftovers
from mindtrain.console import say
from mindtrain.errors import CheckpointError
from mindtrain.tracking.metrics_file import METRICS, restart_records
from mindtrain.tracking.status import naming_this_process


@dataclass(frozen=True)
class RunFolder:
    path: Path
    choices: list[Path]  # the checkpoints that it may resume from, newest first
    resume_from: Path | None = None

    def verified(self, ranks: Ranks) -> "RunFolder":
        """Chooses the newest valid one. This is collective."""
        if not self.choices:
            return self
        source = newest_valid(self.choices, weights_only=False, ranks=ranks)
        return replace(self, resume_from=source)

    @property
    def history(self) -> Path:
        """The run whose records this one continues."""
        return (run_of(self.resume_from) if self.resume_from else None) or self.path

    def begin(self, config_yaml: str, step: int, source: Path | None) -> None:
        """Leaves the folder as if the run had just reached `step`, which `source` holds."""
        remove_leftovers(self.path)
        is_kept = source and source.parent.name == KEPT and run_of(source) == self.path.resolve()
        if source and is_kept and not step_folder(self.path, step).exists():
            # A later resume must find it, once the later ones are set aside.
            kept.link(source, self.path, step_folder(self.path, step))
        for later in saved_steps(self.path):
            if later > step:
                _set_aside(step_folder(self.path, later))
        write_config(self.path, config_yaml)
        restart_records(self.path, self.history, step)


def write_config(run: Path, config_yaml: str) -> None:
    partial = run / f".{CONFIG}.partial"
    partial.write_text(config_yaml, encoding="utf-8")
    partial.replace(run / CONFIG)


@contextmanager
def claim_run_folder(
    config: CheckpointConfig, default_name: str, begun: Path | None = None
) -> Iterator[RunFolder]:
    """Locks the folder. If the run fails before its first step, a new folder is removed.

    `begun` is the folder that this same command took before its launcher restarted it.
    """
    if begun:
        resume = LATEST if saved_steps(begun) else config.resume
        config = replace(config, out_dir=str(begun), resume=resume)
    path, created = _make_folder(config, default_name)
    lock = FileLock(path / LOCK, timeout=0.3)  # The web page may be looking at it just now.
    try:
        lock.acquire()
    except Timeout:
        raise CheckpointError(
            f"Another run is using {path}. Stop it first, or choose another --out-dir."
        ) from None
    try:
        with naming_this_process(path):
            yield _examine(path, config.resume, is_ours=begun is not None)
    finally:
        lock.release()
        if created and not (path / CONFIG).exists():
            with suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                for folder in created:
                    folder.rmdir()


def _make_folder(config: CheckpointConfig, default_name: str) -> tuple[Path, list[Path]]:
    """Returns the folder, and those that had to be created for it, innermost first."""
    must_be_new = not (config.out_dir or config.resume)
    while True:
        path = choose_run_folder(config, default_name)
        missing = [folder for folder in (path, *path.parents) if not folder.exists()]
        _refuse_foreign_files(path)
        try:
            path.mkdir(parents=True, exist_ok=not must_be_new)
            return path, missing
        except OSError as error:
            if not (must_be_new and path.is_dir()):  # else another run has just taken the name
                raise CheckpointError(
                    f"Cannot make the folder {path}: {error.strerror}. Choose another --out-dir."
                ) from None


def _refuse_foreign_files(path: Path) -> None:
    if (path / manifest.FILE_NAME).exists():
        raise CheckpointError(
            f"{path} is a checkpoint, not a run folder. Choose another --out-dir."
        )
    for name in (CONFIG, METRICS):
        if (path / name).exists() and not (has_saved_config(path) or saved_steps(path)):
            raise CheckpointError(
                f"{path} has a {name} of its own, which a run would replace. "
                "Choose another --out-dir."
            )


def _examine(path: Path, resume: str | None, is_ours: bool) -> RunFolder:
    for name in (BEST, BEFORE_DECAY):
        kept.recover(path / name)
    choices: list[Path] = []
    if resume and is_only_scored(path) and resume in (LATEST, str(path), f"{path}/"):
        return RunFolder(path, choices)
    if resume == LATEST and not saved_steps(path):
        say(f"There is no checkpoint in {path} to resume: starting from the beginning.")
    elif resume:
        choices = candidates(path if resume == LATEST else Path(resume))
    is_named = choices and run_of(choices[0]) == path.resolve()
    continuing = is_ours or resume == LATEST or is_named
    if not continuing and any((path / name).exists() for name in (CONFIG, METRICS, CHECKPOINTS)):
        raise CheckpointError(
            f"{path} already holds a run. Go on with it by a bare --resume, or choose another "
            "--out-dir."
        )
    return RunFolder(path, choices)


def _set_aside(checkpoint: Path) -> None:
    target = kept.set_aside(checkpoint)
    with suppress(FileNotFoundError):  # its records are about to leave the run's file
        shutil.copy(checkpoint.parents[1] / METRICS, target)
    say(f"{checkpoint.name} is later than the step resumed from: kept as {target}.")
