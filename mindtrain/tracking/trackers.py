"""Trackers get a copy of every record. One that fails is named, and training goes on."""

import os
import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindtrain.console import say
from mindtrain.tracking.config import TrackingConfig
from mindtrain.tracking.metrics_file import Record, json_line

_SECONDS_TO_FINISH = 60


class Tracker:
    """Tracks nothing."""

    def log(self, record: Record) -> None:
        pass

    def close(self, status: str) -> None:
        """`status`: FINISHED, KILLED (stopped early, and resumable) or FAILED."""


class MlflowTracker(Tracker):
    def __init__(self, config: TrackingConfig, run: Path, params: dict[str, Any]) -> None:
        self._worker = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("mlflow_worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"},
            start_new_session=True,  # Ctrl-C is for the trainer, which then reports the status
            text=True,
        )
        self._failed = False
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._feed_worker, daemon=True).start()
        start = {"folder": str(run.resolve()), "experiment": config.experiment, "params": params}
        self._lines.put(json_line(start))

    def _feed_worker(self) -> None:
        assert self._worker.stdin
        with suppress(OSError), self._worker.stdin as pipe:
            for line in iter(self._lines.get, ""):
                pipe.write(line)
                pipe.flush()

    def log(self, record: Record) -> None:
        if not self._has_failed():
            self._lines.put(json_line(record | {"time": time.time()}))

    def close(self, status: str) -> None:
        assert self._worker.stdout
        self._lines.put(json_line({"status": status}))
        self._lines.put("")
        try:
            self._worker.wait(_SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            self._worker.kill()
            self._worker.wait()
        self._has_failed()
        self._worker.stdout.close()

    def _has_failed(self) -> bool:
        assert self._worker.stdout
        if not self._failed and self._worker.poll():
            self._failed = True
            cause = (self._worker.stdout.read().split() or ["no answer"])[-1]
            say(f"MLflow has stopped recording ({cause}). metrics.jsonl has every record.")
        return self._failed


def open_tracker(config: TrackingConfig, run: Path, params: dict[str, Any]) -> Tracker:
    return MlflowTracker(config, run, params) if config.tracker == "mlflow" else Tracker()
