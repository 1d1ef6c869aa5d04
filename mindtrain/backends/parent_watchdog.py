"""Sends this process SIGTERM when its launcher has gone.

torchrun dies of SIGUSR1, and deepspeed of any signal, without telling their ranks.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from mindtrain.backends.launcher import FIRST_PARENT, Launch
from mindtrain.console import say

_SECONDS_BETWEEN_LOOKS = 0.5


@contextmanager
def stopping_with_launcher(launch: Launch) -> Iterator[None]:
    # Slurm ends its own tasks. On Windows, SIGTERM would end the process with nothing saved.
    if launch.launcher in ("", "srun") or sys.platform == "win32":
        yield
        return
    has_ended = threading.Event()

    def watch() -> None:
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            launchers = _launchers()
            while all(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in launchers):
                if has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                    return
        say(f"{launch.launcher} has gone: stopping.")
        os.kill(os.getpid(), signal.SIGTERM)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def _launchers() -> list[psutil.Process]:
    """Raises NoSuchProcess if one has gone already."""
    if not FIRST_PARENT:  # the first process of a container
        return []
    found = [psutil.Process(FIRST_PARENT)]
    with suppress(psutil.AccessDenied):
        # A script between the launcher and this rank has the rank's variables too.
        # RANK would not tell: some clusters give it to the launcher, as the node's number.
        while "LOCAL_RANK" in found[-1].environ() and (parent := found[-1].parent()):
            found.append(parent)
        node = found[-1]
        # The `deepspeed` command starts this second launcher in its own session, unless by ssh.
        if "deepspeed.launcher.launch" in node.cmdline() and os.getsid(node.pid) != node.pid:
            if os.getsid(node.ppid()) != os.getsid(node.pid):
                raise psutil.NoSuchProcess(node.ppid())
            found.append(psutil.Process(node.ppid()))
    return found
