"""What the benchmarks share: cases in fresh processes, and their report."""

import json
import os
import platform
import statistics
import subprocess
import sys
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


def median_and_spread(values: list[float]) -> str:
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def machine(device: str = "auto") -> str:
    if device != "cpu" and torch.cuda.is_available():
        simulated = ", simulated: its times mean nothing" * ("NULL_CARD" in os.environ)
        hardware = torch.cuda.get_device_name() + simulated
    else:
        name = torch.cpu.get_capabilities().get("cpu_name", platform.machine())
        hardware = f"{name}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}"
    packages = [name for name in ("torch", "transformers") if find_spec(name)]
    return f"{hardware}; " + ", ".join(f"{name} {version(name)}" for name in packages)
