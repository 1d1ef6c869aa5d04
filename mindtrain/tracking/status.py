"""What a run leaves in its folder for those who watch it: its state, its log and its samples."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from mindtrain.redaction import redact
from mindtrain.streams import printable
from mindtrain.tracking.metrics_file import json_line

STATUS, LOG, SAMPLES = "status.json", "log.txt", "samples.jsonl"
HOLDER = ".process.json"  # It is there from before the data is read, until the run ends.
VERSION = 1


def describe_process(pid: int | None = None) -> dict[str, Any]:
    """Its start tells it from a later process with the same id."""
    process = psutil.Process(pid)
    return {"host": socket.gethostname(), "pid": process.pid, "started": process.create_time()}


def find_process(described: dict[str, Any]) -> psutil.Process | None:
    """Returns it if it is on this machine, and has not ended."""
    with suppress(psutil.Error, KeyError, TypeError, ValueError, OverflowError):
        process = psutil.Process(described["pid"])
        is_same = (
            abs(process.create_time() - described["started"]) < 2
        )  # The clock may be adjusted.
        if is_same and described["host"] == socket.gethostname():
            return None if process.status() == psutil.STATUS_ZOMBIE else process
    return None


def write_status(file: Path, status: dict[str, Any]) -> None:
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(json_line({"version": VERSION} | status), encoding="utf-8")
    partial.replace(file)


def read_status(file: Path) -> dict[str, Any]:
    """Is empty for a file that is missing, damaged or of a later version."""
    with suppress(OSError, ValueError, RecursionError), file.open("rb") as stream:
        status = json.loads(stream.read(2**16))
        if isinstance(status, dict) and status.get("version") == VERSION:
            return status
    return {}


@contextmanager
def naming_this_process(run: Path) -> Iterator[None]:
    with suppress(OSError):
        write_status(run / HOLDER, describe_process())
    try:
        yield
    finally:
        for name in (HOLDER, f".{HOLDER}.partial"):
            with suppress(OSError):
                (run / name).unlink()


class RunReport:
    """A failure to write any of these files must not end the run."""

    def __init__(self, run: Path) -> None:
        self._run, self._status = run, describe_process() | {"state": "running"}

    def update(self, **status: Any) -> None:
        self._status |= status
        with suppress(OSError):
            write_status(self._run / STATUS, self._status)

    def log(self, text: str) -> None:
        self._append(LOG, redact(text) + "\n")

    def add_sample(self, step: int, prompt: str, text: str) -> None:
        sample = {"step": step, "prompt": prompt, "text": text}
        self._append(SAMPLES, json.dumps(sample, ensure_ascii=False) + "\n")  # People read it.

    def fail(self, cause: str) -> None:
        message = printable(redact(cause))[:4000]
        self.log(f"error: {message}")
        self.update(state="failed", error=message)

    def _append(self, name: str, text: str) -> None:
        with (
            suppress(OSError),
            (self._run / name).open("a", encoding="utf-8", errors="replace") as file,
        ):
            file.write(text)
