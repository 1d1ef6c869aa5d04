"""What a run's folder says of it, whoever started it."""

import socket
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from mindtrain.checkpoint.folders import is_in_use, saved_steps
from mindtrain.errors import ConfigError
from mindtrain.tracking.metrics_file import METRICS, Record, parse_records
from mindtrain.tracking.status import HOLDER, LOG, SAMPLES, STATUS, find_process, read_status
from mindtrain.ui.jobs import Job, error_in, tail

ACTIVE = ("preparing", "running")


def _changed(file: Path) -> float:
    with suppress(OSError):
        return file.stat().st_mtime
    return 0


def _last_records(file: Path) -> list[Record]:
    return list(parse_records(tail(file).split("\n")))


class RunView:
    """It reads each thing once, so make a new one for each look."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self.job = name, folder, Job(folder, "fit")
        self.changed = max(map(_changed, (folder / STATUS, folder / METRICS, self.job.file)))
        # Until a command has begun to train, the status is that of the one before it.
        self._is_job_newer = _changed(self.job.file) > _changed(folder / STATUS)
        self._status, self._holder = read_status(folder / STATUS), read_status(folder / HOLDER)

    @cached_property
    def state(self) -> str:
        """One of ACTIVE, finished, stopped, failed, killed, or idle for a run with no status."""
        state = self._status.get("state")
        is_holder_newer = _changed(self.folder / HOLDER) > _changed(self.folder / STATUS)
        if is_holder_newer and find_process(self._holder):
            return "preparing"
        if self._is_job_newer and not self.job.result:
            if self.job.process:
                return "preparing"
            if not self.job.result:  # It may have ended just now.
                return "failed" if error_in(self.job.log) else "stopped"
        if self.job.process:  # It outlives its last status, and until then Resume is refused.
            return "running"
        if state == "running":
            is_here = self._status.get("host") == socket.gethostname()
            if find_process(self._status) or (not is_here and is_in_use(self.folder)):
                return "running"
            state = read_status(self.folder / STATUS).get("state")  # It may have ended just now.
            return "killed" if state == "running" else str(state)
        return state if state in ("finished", "stopped", "failed") else "idle"

    @property
    def error(self) -> str:
        return error_in(self.job.log) if self._is_job_newer else str(self._status.get("error", ""))

    @property
    def log(self) -> str:
        """The page's own command has also said what came before and after the training."""
        is_ours = read_status(self.job.file).get("pid") == self._status.get("pid")
        return (self.job.log if is_ours or self._is_job_newer else "") or tail(self.folder / LOG)

    @cached_property
    def numbers(self) -> dict[str, Any]:
        """The latest value of each metric, with `total_steps` and `seconds_left`."""
        records = *_last_records(self.folder / METRICS), self._status
        return {k: v for record in records for k, v in record.items() if isinstance(v, int | float)}

    @property
    def has_rewards(self) -> bool:
        return "reward" in self.numbers or "val_reward" in self.numbers

    @property
    def samples(self) -> list[Record]:
        """The newest first. A resumed run may have written a step again."""
        by_step = {record["step"]: record for record in _last_records(self.folder / SAMPLES)}
        return [
            by_step[s] for s in sorted(by_step, reverse=True) if s <= self.numbers.get("step", 0)
        ]

    @property
    def saved_step(self) -> int | None:
        return max(saved_steps(self.folder), default=None)

    def stop(self) -> None:
        """The run then saves, and ends."""
        with suppress(psutil.Error):
            if process := self.job.process or find_process(self._holder):
                return process.terminate()
        raise ConfigError("The page cannot reach that run's process. Stop it where it was started.")
