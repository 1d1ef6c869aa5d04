"""All that should be run on a GPU, in under ten minutes, as one report: launch/gpu-check.sh

Without a GPU it runs shrunk, to show that it works.
"""

import argparse
import importlib.util
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks.harness import machine

SECONDS, SECONDS_PER_CHECK = 570, 240
GPUS = torch.cuda.device_count()
TORCHRUN = "torch.distributed.run --local_addr=127.0.0.1 --nproc_per_node=2 -m"
GOALS = "Goals: 240,000 tokens/s for minimind2-small on a 3090; 200,000 for gpt-406m on an H100."


def checks() -> Iterator[tuple[str, str, str | None]]:
    """Most important first: a name, a module to run, and what it lacks here."""
    model = "--model minimind2-small --amp --compile" if GPUS else "--model tiny --max-seq-len 64"
    verify = f"mindtrain verify {model} --batch-size 2 --grad-accum 2 --verify-steps 3"
    no_peer = None if importlib.util.find_spec("transformers") else "transformers"
    speed = "benchmarks.speed --rounds 1"
    yield "tests", "pytest -q -m gpu tests/backends/test_gpu.py", None
    yield "verify", verify, None
    small = "--batch-size 32 --grad-accum 8" if GPUS else "--model tiny --max-seq-len 64"
    yield "speed", f"{speed} {small} --peers", None
    large = "--model gpt-406m --max-seq-len 1024 --grad-accum 12 --train-steps 4 --peers"
    enough = GPUS and torch.cuda.get_device_properties().total_memory > 20 * 2**30
    yield "gpt-406m", f"{speed} {large}", None if enough else "a card of 24 GB"
    yield "planner", "benchmarks.planner quick", None
    for backend in ("ddp", "fsdp", "deepspeed", "fairscale"):
        lacks = "a second GPU" if GPUS == 1 or not (GPUS or backend == "ddp") else None
        if backend in ("deepspeed", "fairscale") and not importlib.util.find_spec(backend):
            lacks = backend
        line = verify.replace(" --compile", "")
        yield f"verify on {backend}", f"{TORCHRUN} {line} --backend {backend}", lacks
    on_gpu = None if GPUS else "a GPU"
    yield "speed beside the peers", f"{speed} {small}", no_peer
    yield "CUDA graphs", f"{speed} {small} --cuda-graphs --peers", on_gpu
    yield "memory", "benchmarks.memory", on_gpu or no_peer


def run(line: str, seconds: float) -> tuple[str, str]:
    with tempfile.TemporaryFile("w+") as output:
        words = [sys.executable, "-m", *shlex.split(line)]
        job = subprocess.Popen(words, stdout=output, stderr=subprocess.STDOUT)
        try:
            verdict = "FAILED" if job.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            for process in (*psutil.Process(job.pid).children(recursive=True), job):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            verdict = "FAILED: out of time"
        output.seek(0)
        return verdict, "".join(output.readlines()[-40:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    report = parser.parse_args().out
    deadline, failed = time.monotonic() + SECONDS, False
    sections = [f"# GPU check\n\n{machine()}; {GPUS} GPU(s).\n\n{GOALS}\n"]
    for name, line, lacks in checks():
        left = deadline - time.monotonic()
        if lacks:
            verdict, text = f"skipped, for want of {lacks}", ""
        elif left < 20:
            verdict, text = "FAILED: no time was left. Run its line by itself", ""
        else:
            verdict, text = run(line, min(left, SECONDS_PER_CHECK))
        failed |= verdict.startswith("FAILED")
        print(f"{name}: {verdict}", flush=True)
        sections.append(f"## {name}: {verdict}\n\n```\n$ python -m {line}\n{text}```\n")
        report.write_text("\n".join(sections), encoding="utf-8")
    print(f"Wrote {report}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
