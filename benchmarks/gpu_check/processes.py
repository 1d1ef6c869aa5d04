"""Running a command for a limited time, and leaving none of its processes behind."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_DIE = 3  # a process that is stuck in a driver may never do so


def run_limited(words: list[str], env: dict[str, str], log: Path, seconds: float) -> int | None:
    """The exit status, or None if time ran out. The output is added to `log`."""
    _adopt_orphans()
    others = _children()
    with log.open("ab") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        job = subprocess.Popen(words, cwd=CHECKOUT, env=env, start_new_session=True, **streams)
    try:
        return job.wait(max(seconds, 0))
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(job.pid, signal.SIGKILL)
        deadline = time.monotonic() + _SECONDS_TO_DIE
        with suppress(subprocess.TimeoutExpired):
            job.wait(_SECONDS_TO_DIE)
        _end_orphans(others, deadline)


def _adopt_orphans() -> None:
    """torchrun's ranks leave the process group. Adopted, they can still be found and ended."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _end_orphans(others: set[int], deadline: float) -> None:
    while (orphans := _children() - others) and time.monotonic() < deadline:
        for pid in orphans:  # their own children are the next round's orphans
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.02)


def _children() -> set[int]:
    children = set()
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                children.add(int(stat.parent.name))
    return children
