"""When torchrun restarts its ranks, they go on with the run that they had begun."""

import itertools
import os
import sys
from contextlib import suppress
from pathlib import Path

from mindtrain.backends.world import World
from mindtrain.data.storage.cache import hash_of

_fits = itertools.count()


class RestartNote:
    """Names the run's folder. It lies among torchrun's logs, which are new for each launch."""

    def __init__(self) -> None:
        log = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))  # LAUNCH/attempt_N/RANK/FILE
        name = f"mindtrain-{hash_of(sys.argv, next(_fits))[:16]}"  # a script may make many runs
        is_keeper = os.environ.get("LOCAL_RANK") == "0" and len(log.parents) > 3
        may_restart = os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
        self._file = log.parents[2] / name if is_keeper and may_restart else None

    def read(self, world: World) -> Path | None:
        """Every node has a note, as rank 0 may be on another node after the restart."""
        folder = None
        if self._file:
            with suppress(FileNotFoundError):
                folder = os.fsdecode(self._file.read_bytes())
        return next((Path(found) for found in world.gather(folder) if found), None)

    def write(self, folder: Path) -> None:
        if self._file:
            self._file.write_bytes(os.fsencode(folder))
