"""Watches a run folder, and hands each new checkpoint's weights to the engine."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mindtrain.checkpoint.folders import (
    LOCK,
    has_saved_config,
    is_checkpoint,
    saved_steps,
    step_folder,
)
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.server.worker import Weights, Worker

_SECONDS_BETWEEN_LOOKS = 1
Version = tuple[Path, int]  # A resumed run may write a step's folder again.


def newest(run: Path) -> Version | None:
    """A checkpoint gets its name only when it is whole."""
    try:
        folder = step_folder(run, saved_steps(run)[-1])
        return folder, folder.stat().st_mtime_ns
    except (IndexError, OSError):
        return None


def await_first_checkpoint(run: Path) -> Version:
    if is_checkpoint(run) or not ((run / LOCK).exists() or has_saved_config(run) or newest(run)):
        raise ConfigError(f"--follow needs the folder of a run that has begun, and {run} is none.")
    if not newest(run):
        say(f"Waiting for the first checkpoint in {run}.")
    while not (version := newest(run)):
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return version


@contextmanager
def following(
    run: Path, seen: Version, worker: Worker, read: Callable[[Checkpoint], Weights]
) -> Iterator[None]:
    """`read` loads a checkpoint whole into host memory, so that a failure changes nothing."""
    has_ended = threading.Event()

    def watch(seen: Version) -> None:
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            if (version := newest(run)) is None or version == seen:
                continue
            seen = version
            try:
                worker.swap_weights(read(Checkpoint.find(seen[0])), seen[0].name)
            except Exception as error:  # The run may have removed it meanwhile.
                say(
                    f"Still serving {worker.fingerprint}, as {seen[0].name} cannot be used: {error}"
                )

    watcher = threading.Thread(target=watch, args=[seen], daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()
