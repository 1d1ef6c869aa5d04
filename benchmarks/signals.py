"""A signal to each launcher of gpt-406m on two ranks: python -m benchmarks.signals [FLAG...]

It times the launcher, the ranks and all that they started until the last has ended, and then
checks the checkpoint's hashes. The flags go to `fit`.
"""

import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import machine
from mindtrain.checkpoint.folders import newest_valid, saved_steps, step_folder
from tests.launching import assert_all_end, launch, wait_for_steps

TARGET_SECONDS = 30
BACKENDS = {"torchrun": "--backend=fsdp", "deepspeed": "--zero-stage=2"}
FLAGS = "--model=gpt-406m --batch-size=1 --max-seq-len=64 --train-steps=1000 --tracker=none"


def seconds_to_stop(launcher: str, number: signal.Signals, flags: list[str], run: Path) -> float:
    words = ["fit", *FLAGS.split(), BACKENDS[launcher], *flags, "--log-every=1", f"--out-dir={run}"]
    with launch(launcher, words) as job:
        wait_for_steps(run, 1)
        processes = [psutil.Process(job.process.pid), *job.children()]
        began = time.perf_counter()
        job.process.send_signal(number)
        assert_all_end(processes, 10 * TARGET_SECONDS)
        return time.perf_counter() - began


def main(flags: list[str]) -> None:
    print(f"{machine()}\n{' '.join([FLAGS, *flags])}")
    slowest = 0.0
    for launcher, backend in BACKENDS.items():
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            with tempfile.TemporaryDirectory() as folder:
                run = Path(folder, "run")
                seconds = seconds_to_stop(launcher, number, flags, run)
                [step] = saved_steps(run)
                newest_valid([step_folder(run, step)], weights_only=False)
            slowest = max(slowest, seconds)
            case = f"{launcher} {backend}"
            print(f"{case:<26}{number.name:<8}{seconds:5.1f} s, step {step} is sound", flush=True)
    if slowest > TARGET_SECONDS:
        sys.exit(f"The target is {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
