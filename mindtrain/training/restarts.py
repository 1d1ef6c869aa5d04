"""When torchrun restarts its ranks, or Slurm its job, they go on with the run they had begun."""

import itertools
import os
import sys
from contextlib import suppress
from pathlib import Path

from mindtrain.backends.world import World
from mindtrain.data.storage.cache import hash_of

_fits = itertools.count()


class RestartNote:
    """Names the run's folder. It lies where slurm.sh says, or among this launch's logs."""

    def __init__(self) -> None:
        name = f"mindtrain-{hash_of(sys.argv, next(_fits))[:16]}"  # a script may make many runs
        folder = _notes_folder() if os.environ.get("LOCAL_RANK") == "0" else None
        self._file = folder / name if folder else None

    def read(self, world: World) -> Path | None:
        """Every node has a note, as rank 0 may be on another node after the restart."""
        folder = None
        if self._file:
            with suppress(FileNotFoundError):
                folder = os.fsdecode(self._file.read_bytes())
        return next((Path(found) for found in world.gather(folder) if found), None)

    def write(self, folder: Path) -> None:
        if self._file:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_bytes(os.fsencode(folder))


def _notes_folder() -> Path | None:
    if given := os.environ.get("MINDTRAIN_RESTART_NOTES"):
        return Path(given)
    log = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # LAUNCH/attempt_N/RANK/FILE
    may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
    return log.parents[2] if may_restart and len(log.parents) > 3 else None
