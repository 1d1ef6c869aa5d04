"""A teacher or a reward model may be another run's checkpoint, which that run will remove.

So a run keeps its own links to those weights, which a resume or a repeat reads.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from mindtrain.checkpoint import kept, manifest
from mindtrain.checkpoint.config import LATEST, CheckpointConfig
from mindtrain.checkpoint.folders import KEPT, choose_run_folder, is_checkpoint
from mindtrain.console import say
from mindtrain.data.storage.cache import hash_of


class Dependencies:
    def __init__(
        self, config: CheckpointConfig, default_name: str, repeated_run: Path | None
    ) -> None:
        source = config if config.resume == LATEST else replace(config, out_dir=None)
        self._earlier_run = (
            choose_run_folder(source, default_name) if config.resume else repeated_run
        )

    def locate(self, role: str, name: str) -> str:
        """Returns where to read the model that the settings call `name`."""
        copy = self._earlier_run and _copy_in(self._earlier_run, role, name)
        return str(copy.absolute()) if copy and is_checkpoint(copy) else name

    def keep(self, run: Path, models: Iterable[tuple[str, str]]) -> None:
        """Takes each model's role and name."""
        for role, name in models:
            source, target = Path(self.locate(role, name)), _copy_in(run, role, name)
            if target.exists() or not (source / manifest.FILE_NAME).is_file():
                continue
            try:
                kept.link(source, run, target, weights_only=True)
            except OSError as error:
                say(f"Could not keep the {role} with this run: {error}. A resume needs {name}.")


def _copy_in(run: Path, role: str, name: str) -> Path:
    return run / KEPT / f"{role}-{hash_of(name)[:8]}"
