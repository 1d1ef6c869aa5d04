"""Finding run folders and the valid checkpoints in them."""

import re
from collections.abc import Sequence
from pathlib import Path

from mindtrain.checkpoint import manifest
from mindtrain.checkpoint.config import LATEST, CheckpointConfig
from mindtrain.checkpoint.manifest import DamagedCheckpointError, Manifest
from mindtrain.console import say
from mindtrain.errors import CheckpointError
from mindtrain.paths import file_hash, suggest_path

CHECKPOINTS = "checkpoints"
CONFIG = "config.yaml"
OPTIMIZER = "optimizer.safetensors"
NATIVE_OPTIONS = "native_options.json"
SAVED_CONFIG_HEADER = (
    "# Written by mindtrain. `mindtrain fit --config THIS_FILE` repeats the run.\n"
)
_DEFAULT_PARENT = Path("runs")


def step_folder(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:08d}"


def saved_steps(run: Path) -> list[int]:
    names = (path.name for path in (run / CHECKPOINTS).glob("step-*"))
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d{8})", name)))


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
        if source.resolve().parent.name == CHECKPOINTS:
            return source.resolve().parents[1]
    name = config.run_name or default_name
    pattern = re.compile(re.escape(name) + r"(?:-([1-9]\d*))?")
    matches = (pattern.fullmatch(path.name) for path in _DEFAULT_PARENT.glob("*"))
    newest = max((int(match[1] or 1) for match in matches if match), default=0)
    number = max(newest, 1) if config.resume == LATEST else newest + 1
    return _DEFAULT_PARENT / (name if number == 1 else f"{name}-{number}")


def has_saved_config(run: Path) -> bool:
    header = SAVED_CONFIG_HEADER.split(".")[0].encode()
    return (run / CONFIG).is_file() and header in (run / CONFIG).read_bytes()


def resumable_runs() -> list[Path]:
    return sorted(run for run in _DEFAULT_PARENT.glob("*") if saved_steps(run))


def candidates(path: Path) -> list[Path]:
    """Returns the checkpoints that a path can mean, newest first."""
    if not path.exists():
        raise CheckpointError(f"{path} does not exist.{suggest_path(path)}")
    if (path / manifest.FILE_NAME).exists() or (path / "model.safetensors").exists():
        return [path]
    run = path.parent if path.name == CHECKPOINTS else path
    if steps := saved_steps(run):
        return [step_folder(run, step) for step in reversed(steps)]
    raise CheckpointError(
        f"{path} holds no checkpoint. Give a run folder, or a folder from its {CHECKPOINTS}/."
    )


def newest_valid(folders: Sequence[Path], *, weights_only: bool) -> Path:
    """Damaged checkpoints are reported and skipped. If all are damaged, that is an error."""
    for folder in folders[:-1]:
        try:
            _verify(folder, weights_only)
            return folder
        except DamagedCheckpointError as error:
            say(f"{error.summary} Trying the checkpoint before it.")
    _verify(folders[-1], weights_only)
    return folders[-1]


def _verify(folder: Path, weights_only: bool) -> None:
    for name, expected in Manifest.read(folder).files.items():
        path = folder / Path(name).name
        if name == CONFIG or (weights_only and name == OPTIMIZER):  # not read, so not needed
            continue
        if not path.is_file():
            raise DamagedCheckpointError(path, "it is missing")
        if file_hash(path) != expected:
            raise DamagedCheckpointError(path, "it does not match its hash")
