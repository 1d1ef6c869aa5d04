"""Commands that outlive the page: fit, eval and export. Their files lie in the run's folder."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import psutil

from mindtrain.errors import ConfigError
from mindtrain.tracking.status import describe_process, find_process, read_status, write_status

JOBS = ".ui"
_TAIL_BYTES = 2**15
PYTHON = sys.executable, "-P", "-m"  # Without -P, a .py file among the data could be imported.
# The page's secrets are not a command's business, and its output is read as UTF-8.
ENVIRONMENT = {"MINDTRAIN_UI_PASSWORD": "", "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1"}


def tail(file: Path) -> str:
    """Returns its last lines. A link is not followed, since it might lead out of the folders."""
    try:
        with file.open("rb") as stream:
            start = stream.seek(max(0, stream.seek(0, os.SEEK_END) - _TAIL_BYTES))
            text = "" if file.is_symlink() else stream.read(_TAIL_BYTES).decode(errors="replace")
    except OSError:
        return ""
    return text.partition("\n")[2] if start else text


def error_in(log: str) -> str:
    """Returns the message that a command ended with, or else the last line of its traceback."""
    if errors := list(re.finditer(r"^error: ", log, re.M)):
        return log[errors[-1].end() :].strip()
    return log.strip().splitlines()[-1] if "Traceback (most recent call last)" in log else ""


class Job:
    def __init__(self, run: Path, command: str) -> None:
        self._command = command
        self.file = run / JOBS / f"{command}.json"
        self._log, self._result = self.file.with_suffix(".log"), self.file.with_suffix(".out")

    @property
    def process(self) -> psutil.Process | None:
        return find_process(read_status(self.file))

    @property
    def log(self) -> str:
        return tail(self._log)

    @property
    def result(self) -> str:
        """Is empty unless the command has succeeded."""
        return tail(self._result).strip()

    def start(self, *words: str) -> None:
        if self.process:
            raise ConfigError("That is already under way. Wait until it ends.")
        if self.file.parent.is_symlink():
            raise ConfigError(f"{self.file.parent} is a link. Remove it.")
        self.file.parent.mkdir(parents=True, exist_ok=True)
        for file in self.file.parent.glob(f"*{self._command}.*"):  # Any of them might be a link.
            file.unlink()
        last = ["--json"] if self._command == "fit" else []  # Without it, fit prints no result.
        with self._log.open("xb") as log, self._result.open("xb") as result:
            child = subprocess.Popen(
                [*PYTHON, "mindtrain", self._command, *words, *last],
                stdin=subprocess.DEVNULL,
                stdout=result,
                stderr=log,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,  # Neither Ctrl-C nor a closed terminal reaches it.
            )
        write_status(self.file, describe_process(child.pid))
        threading.Thread(target=child.wait, daemon=True).start()
