"""Real ranks on 127.0.0.1, each launch with a timeout."""

import itertools
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import psutil

from tests.support import ROOT

_ports = itertools.cycle(random.SystemRandom().sample(range(10_000, 20_000), 10_000))


def free_port():
    """Below those that the system hands out, which another job's connection could take."""
    for port in _ports:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wait_for_steps(run, count=3):
    file = run / "metrics.jsonl"
    wait_until(lambda: file.exists() and file.read_text().count("\n") >= count)


class Job:
    """A launcher and all that it starts. Leaving the `with` block ends what is left of them."""

    def __init__(self, *words, env=None, cwd=None):
        self._out, self._err = (tempfile.TemporaryFile("w+") for _ in range(2))  # noqa: SIM115
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        base = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": loopback, "PATH": path}
        hidden = {} if os.environ.get("MINDTRAIN_TEST_GPUS") else {"CUDA_VISIBLE_DEVICES": ""}
        self.process = subprocess.Popen(
            list(map(str, words)),
            stdout=self._out,
            stderr=self._err,
            env=os.environ | base | hidden | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            for process in [*self.children(), self.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def wait_until_healthy(self, address, timeout=120, path="/health"):
        """For a job that is an HTTP server."""
        deadline = time.monotonic() + timeout
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urlopen(f"{address}{path}", timeout=5):
                return
            time.sleep(0.1)
        raise AssertionError(f"{address} does not answer:\n{self.said()[-6000:]}")

    def said(self):
        """Its standard error so far."""
        return os.pread(self._err.fileno(), 2**24, 0).decode(errors="replace")

    def address(self):
        """For `serve` and `ui` on port 0, which say where they listen."""

        def found():
            assert self.process.poll() is None, self.said()[-6000:]
            return re.search(r"(http://127\.0\.0\.1:\d+)\S*\n", self.said())

        wait_until(found)
        return found()[1]

    def finish(self, timeout=300, succeeds=True):
        """Standard output and standard error."""
        with self, suppress(subprocess.TimeoutExpired):
            self.process.wait(timeout)
            timeout = None
        for file in (self._out, self._err):
            file.seek(0)
        out, err = self._out.read(), self._err.read()
        assert timeout is None, f"timed out:\n{err[-6000:]}"
        assert (self.process.returncode == 0) == succeeds, f"{out[-1000:]}\n{err[-9000:]}"
        return out, err


def torchrun(ranks, module, *words, options=(), port=None, python=sys.executable, **job):
    place = ["--master_addr=127.0.0.1", f"--master_port={port or free_port()}"]
    launcher = [python, "-m", "torch.distributed.run", *place, *options]
    return Job(*launcher, f"--nproc_per_node={ranks}", "-m", module, *words, **job)


def listening(command, *words, **job):
    return Job(sys.executable, "-P", "-m", "mindtrain", command, "--port", 0, *words, **job)


def launch(launcher, words):
    if launcher == "torchrun":
        return torchrun(2, "mindtrain", *words)
    place = ["--master_addr", "127.0.0.1", "--master_port", free_port(), "--num_gpus", 2]
    return Job("deepspeed", *place, "--module", "mindtrain", *words)


def assert_all_end(processes, seconds=30):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    try:
        wait_until(lambda: not any(map(is_alive, processes)), seconds)
    finally:
        for process in filter(is_alive, processes):
            process.kill()
