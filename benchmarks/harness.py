"""What the benchmarks share: fresh processes, alternated rounds, and their report."""

import json
import os
import platform
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec

import torch


def in_fresh_process(
    module: str, case: dict, env: dict | None = None, ranks: int = 0, python: str = sys.executable
) -> dict:
    """Runs `python -m module CASE`, whose last line of output is its result."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--local_addr=127.0.0.1",
        f"--nproc_per_node={ranks}",
    ]
    words = [python, *(launcher if ranks else []), "-m", module, json.dumps(case)]
    done = subprocess.run(words, capture_output=True, text=True, env=os.environ | (env or {}))
    if done.returncode:
        sys.exit(f"{module} failed on {case}:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def changed(settings: dict, words: Iterable[str]) -> dict:
    """Takes words such as `rounds=1`."""
    given = dict(word.split("=", 1) for word in words)
    if unknown := given.keys() - settings.keys():
        sys.exit(f"There is no {', '.join(unknown)}. The settings are {settings}.")
    return settings | {key: type(settings[key])(value) for key, value in given.items()}


def alternating(contenders: Iterable[str], rounds: int) -> Iterator[str]:
    """Yields every contender once per round.

    Every second round runs in reverse, so that a drift in the machine's speed favours nobody.
    """
    order = list(contenders)
    for _ in range(rounds):
        yield from order
        order.reverse()


def ratios_by_round(numerators: list[float], denominators: list[float]) -> list[float]:
    """Compares results of the same round only, since they met the machine in the same state."""
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def median_and_spread(values: list[float], spec: str = ",.0f") -> str:
    return f"{statistics.median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def ratio_and_spread(numerators: list[float], denominators: list[float]) -> str:
    return median_and_spread(ratios_by_round(numerators, denominators), ".2f")


def machine(device: str = "auto") -> str:
    if device != "cpu" and torch.cuda.is_available():
        simulated = ", simulated: its times mean nothing" if "NULL_CARD" in os.environ else ""
        hardware = torch.cuda.get_device_name() + simulated
    else:
        name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        hardware = f"{name}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    packages = [name for name in ("torch", "transformers") if find_spec(name)]
    return f"{hardware}; " + ", ".join(f"{name} {version(name)}" for name in packages)


@contextmanager
def listening(*words: str):
    """Starts a server on a free port, and yields a client of it."""
    import httpx

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [*words, "--port", str(port)], stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False
        ) as client:
            while not _is_healthy(client):
                assert server.poll() is None, f"{words} has ended."
                time.sleep(0.2)
            yield client
    finally:
        server.terminate()
        server.wait()


def _is_healthy(client) -> bool:
    import httpx

    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
