"""Trackers get a copy of every record. One that fails is named, and training goes on."""

import queue
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindtrain.console import say
from mindtrain.errors import require_extra
from mindtrain.tracking.config import TrackingConfig
from mindtrain.tracking.metrics_file import Record, json_line

_SECONDS_TO_FINISH = 60
_NAMES = {"mlflow": "MLflow", "tensorboard": "TensorBoard", "wandb": "Weights & Biases"}
_HINTS = {"wandb": " It needs `wandb login`, or WANDB_MODE=offline."}


class Tracker:
    """This base class discards everything, as `--tracker none` asks."""

    status = "FAILED"  # It becomes FINISHED, or KILLED when a run stops early and can resume.

    def log(self, record: Record) -> None:
        self._send({"record": record, "time": time.time()})

    def log_text(self, name: str, text: str, step: int) -> None:
        self._send({"name": name, "text": text, "step": step})

    def log_picture(self, path: Path) -> None:
        self._send({"picture": str(path.absolute())})

    def close(self, is_hurried: bool) -> None:
        pass

    def _send(self, message: dict[str, Any]) -> None:
        pass


class _WorkerTracker(Tracker):
    def __init__(self, start: dict[str, Any]) -> None:
        self._worker = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches only the trainer, which sends the status.
            text=True,
        )
        self._kind, self._failed = start["tracker"], False
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        threading.Thread(target=self._feed_worker, daemon=True).start()
        self._send(start)

    def _feed_worker(self) -> None:
        assert self._worker.stdin
        with suppress(OSError), self._worker.stdin as pipe:
            for line in iter(self._lines.get, ""):
                pipe.write(line)
                pipe.flush()

    def _send(self, message: dict[str, Any]) -> None:
        if not self._has_failed():
            self._lines.put(json_line(message))

    def close(self, is_hurried: bool) -> None:
        assert self._worker.stdout
        self._send({"status": self.status})
        self._lines.put("")
        try:
            self._worker.wait(2 if is_hurried else _SECONDS_TO_FINISH)
        except subprocess.TimeoutExpired:
            self._worker.kill()
            self._worker.wait()
        self._has_failed()
        self._worker.stdout.close()

    def _has_failed(self) -> bool:
        assert self._worker.stdout
        if not self._failed and (status := self._worker.poll()):
            self._failed = True
            # The worker prints a cause only when it exits with 1. Otherwise a read could block.
            cause = self._worker.stdout.readline().strip() if status == 1 else ""
            say(
                f"{_NAMES[self._kind]} has not recorded everything ({cause or 'no answer'}). "
                f"metrics.jsonl has every record.{_HINTS.get(self._kind, '')}"
            )
        return self._failed


def check_tracker(config: TrackingConfig) -> None:
    if config.tracker in ("tensorboard", "wandb"):
        require_extra(config.tracker, f"--tracker {config.tracker}")


def open_tracker(config: TrackingConfig, run: Path, params: dict[str, Any], step: int) -> Tracker:
    if config.tracker == "none":
        return Tracker()
    start = {"tracker": config.tracker, "folder": str(run.resolve()), "step": step}
    return _WorkerTracker(start | {"experiment": config.experiment, "params": params})
