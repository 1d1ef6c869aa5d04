"""Finding run folders and the valid checkpoints in them."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Protocol, TypeVar

from filelock import FileLock, Timeout

from mindtrain.checkpoint import manifest
from mindtrain.checkpoint.config import LATEST, CheckpointConfig
from mindtrain.checkpoint.manifest import (
    DamagedCheckpointError,
    Manifest,
    is_optimizer_file,
    shard_rank,
)
from mindtrain.console import say
from mindtrain.errors import CheckpointError
from mindtrain.paths import file_hash, suggest_path

CHECKPOINTS = "checkpoints"
KEPT = "kept"  # the folder of the checkpoints that are named for what they are
BEST, BEFORE_DECAY = f"{KEPT}/best", f"{KEPT}/before-decay"
CONFIG = "config.yaml"
LOCK = ".mindtrain-run"
SCORES = "reference-scores.safetensors"  # of a run that has no checkpoint yet
NATIVE_OPTIONS = "native_options.json"
SAVED_CONFIG_HEADER = (
    "# Written by mindtrain. `mindtrain fit --config THIS_FILE` repeats the run.\n"
)
_DEFAULT_PARENT = Path("runs")
T = TypeVar("T")


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def gather(self, value: T) -> list[T]: ...


def step_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    names = (path.name for path in (run / CHECKPOINTS).glob("step-*"))
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{8})", name)))


def run_of(checkpoint: Path) -> Path | None:
    parent = checkpoint.absolute().parent
    is_kept = parent.name == KEPT and has_saved_config(parent.parent)
    return parent.parent.resolve() if is_kept or parent.name == CHECKPOINTS else None


def is_checkpoint(path: str | Path | None) -> bool:
    names = manifest.FILE_NAME, *(manifest.tensor_file("model", rank) for rank in (None, 0))
    return path is not None and any(Path(path, name).exists() for name in names)


def choose_run_folder(config: CheckpointConfig, default_name: str) -> Path:
    """Returns the given folder, or the resumed run's, or the next of runs/NAME, runs/NAME-2..."""
    if config.out_dir:
        return Path(config.out_dir)
    if config.resume not in (None, LATEST):
        source = Path(config.resume or "")
        if (source / CHECKPOINTS).is_dir():
            return source
        if source.name == CHECKPOINTS:
            return source.parent
        if run := run_of(source.resolve()):
            return run
    name = config.run_name or default_name
    pattern = re.compile(re.escape(name) + r"(?:-([1-9]\d*))?")
    matches = (pattern.fullmatch(path.name) for path in _DEFAULT_PARENT.glob("*"))
    newest = max((int(match[1] or 1) for match in matches if match), default=0)
    number = max(newest, 1) if config.resume == LATEST else newest + 1
    return _DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")


def has_saved_config(run: Path) -> bool:
    return is_saved_config(run / CONFIG)


def is_only_scored(run: Path) -> bool:
    """Whether it stopped after some of its reference's scores, and before any checkpoint."""
    return (run / SCORES).is_file() and has_saved_config(run) and not saved_steps(run)


def is_in_use(run: Path) -> bool:
    """Whether a run holds the folder's lock. Finding out takes that lock for an instant."""
    try:
        with FileLock(run / LOCK, timeout=0) if (run / LOCK).is_file() else nullcontext():
            return False
    except Timeout:
        return True
    except OSError:
        return False


def is_saved_config(file: Path) -> bool:
    header = SAVED_CONFIG_HEADER.split(".")[0].encode()
    return file.is_file() and header in file.read_bytes()


def resumable_runs() -> list[Path]:
    return sorted(run for run in _DEFAULT_PARENT.glob("*") if saved_steps(run))


def candidates(path: Path) -> list[Path]:
    """Returns the checkpoints that a path can mean, newest first."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist.{suggest_path(path)}")
    if is_checkpoint(path):
        return [path]
    run = path.parent if path.name == CHECKPOINTS else path
    if steps := saved_steps(run):
        return [step_folder(run, step) for step in reversed(steps)]
    raise CheckpointError(
        f"{path} holds no checkpoint. Give a run folder, or a folder from its {CHECKPOINTS}/."
    )


def newest_valid(
    folders: Sequence[Path], *, weights_only: bool, ranks: Ranks | None = None
) -> Path:
    """Damaged checkpoints are reported and skipped. If all are damaged, that is an error.

    With `ranks` this is collective, and those that share a folder divide its files among them.
    """
    for folder in folders[:-1]:
        try:
            _verify(folder, weights_only, ranks)
            return folder
        except DamagedCheckpointError as error:
            say(f"{error.summary} Trying the checkpoint before it.")
    _verify(folders[-1], weights_only, ranks)
    return folders[-1]


def _verify(folder: Path, weights_only: bool, ranks: Ranks | None) -> None:
    if ranks is None:
        return _verify_share(folder, weights_only, 0, 1)
    copies, failure = ranks.gather(_copy_of(folder)), None
    sharing = [rank for rank, copy in enumerate(copies) if copy == copies[ranks.rank]]
    try:
        _verify_share(folder, weights_only, sharing.index(ranks.rank), len(sharing))
    except CheckpointError as error:
        failure = error
    if None in copies:
        failure = CheckpointError(
            f"Rank {copies.index(None)} cannot see {folder}. To resume, keep the run folder on "
            "storage that the nodes share, or copy it to the same path on each."
        )
    if failure := next(filter(None, ranks.gather(failure)), None):
        failure.on_every_rank = True
        raise failure


def _copy_of(folder: Path) -> tuple[int, int] | None:
    """The same on all nodes that share the folder. A node's own copy must be checked whole."""
    with suppress(OSError):
        status = folder.stat()
        return status.st_ino, status.st_ctime_ns
    return None


def _verify_share(folder: Path, weights_only: bool, rank: int, size: int) -> None:
    for index, (name, expected) in enumerate(Manifest.read(folder).files.items()):
        if name == CONFIG or (weights_only and is_optimizer_file(name)):  # not read, so not needed
            continue
        if not (path := folder / name).is_file():
            raise DamagedCheckpointError(path, "it is missing")
        # On as many ranks as before, each checks the shards that it is about to read.
        owner = index if (writer := shard_rank(name)) is None else writer
        try:
            if owner % size == rank and file_hash(path) != expected:
                raise DamagedCheckpointError(path, "it does not match its hash")
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
