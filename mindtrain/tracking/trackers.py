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

_SECONDS_TO_FINISH, _SECONDS_AFTER_A_SIGNAL = 60, 15
_MOST_RESTARTS = 3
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
        """Sends the status, and waits until everything is recorded."""

    def leave(self) -> None:
        """Sends the status, which is recorded in the background."""

    def _send(self, message: dict[str, Any]) -> None:
        pass


class _WorkerTracker(Tracker):
    def __init__(self, start: dict[str, Any]) -> None:
        self._start, self._name = start, _NAMES[start["tracker"]]
        self._advice = f"metrics.jsonl has every record.{_HINTS.get(start['tracker'], '')}"
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._ending, self._has_given_up = "", False
        self._worker = self._spawn()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        self._feeder = threading.Thread(target=self._feed, daemon=True)
        self._feeder.start()

    def _spawn(self) -> "subprocess.Popen[str]":
        worker = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C reaches only the trainer, which sends the status.
            text=True,
        )
        _write(worker, json_line(self._start))
        self._start = self._start | {"step": 0}  # or a replacement would purge the later steps
        return worker

    def _feed(self) -> None:
        for line in iter(self._lines.get, ""):
            _write(self._worker, line)

    def _listen(self) -> None:
        """Reports the worker's failures as they happen. A killed one is replaced."""
        for restarts in range(_MOST_RESTARTS + 1):
            cause = "no answer"
            with suppress(OSError), self._worker as worker:
                for line in worker.stdout or ():
                    event, _, cause = line.strip().partition(" ")
                    if event == "unopened":
                        say(f"{self._name} has not started ({cause}). {self._advice}")
            if worker.wait() == 0:
                return
            if worker.returncode > 0 or self._has_given_up or restarts == _MOST_RESTARTS:
                break
            say(f"{self._name}'s process was killed, and may lack records: starting another.")
            self._worker = self._spawn()
            _write(self._worker, self._ending)
        say(f"{self._name} has not recorded everything ({cause}). {self._advice}")

    def _send(self, message: dict[str, Any]) -> None:
        self._lines.put(json_line(message))

    def leave(self) -> None:
        self._ending = json_line({"status": self.status})
        self._lines.put(self._ending)
        self._lines.put("")
        self._feeder.join(2)

    def close(self, is_hurried: bool) -> None:
        self.leave()
        self._listener.join(_SECONDS_AFTER_A_SIGNAL if is_hurried else _SECONDS_TO_FINISH)
        self._has_given_up = True
        if is_hurried and self._listener.is_alive() and not self._feeder.is_alive():
            # It has everything, and its own time limit. Killed, it would leave the run RUNNING.
            say(f"{self._name} is still recording, and ends by itself. {self._advice}")
            return
        self._worker.kill()
        self._listener.join(1)


def _write(worker: "subprocess.Popen[str]", line: str) -> None:
    with suppress(OSError, ValueError):  # It has ended, which the listener reports.
        print(line, end="", file=worker.stdin, flush=True)


def check_tracker(config: TrackingConfig) -> None:
    if config.tracker in ("tensorboard", "wandb"):
        require_extra(config.tracker, f"--tracker {config.tracker}")


def open_tracker(config: TrackingConfig, run: Path, params: dict[str, Any], step: int) -> Tracker:
    if config.tracker == "none":
        return Tracker()
    start = {"tracker": config.tracker, "folder": str(run.resolve()), "step": step}
    return _WorkerTracker(start | {"experiment": config.experiment, "params": params})
