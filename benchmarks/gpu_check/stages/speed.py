"""One round of benchmarks.speed, with a case for each trainer."""

import statistics
from functools import partial
from pathlib import Path

import torch

from benchmarks import speed
from benchmarks.gpu_check.results import Failed, Skipped
from benchmarks.gpu_check.runs import SHIPPED, require_setting, scratch
from benchmarks.harness import median_and_spread
from benchmarks.trainers import measure_what_fits

ON_A_CARD = f"--batch-size {SHIPPED['batch_size']} --grad-accum 4 --train-steps 20"
ON_THE_CPU = "--model tiny --max-seq-len 64 --batch-size 4 --train-steps 4 --no-compile"
LARGE = "--model gpt-406m --max-seq-len 1024 --batch-size 48 --grad-accum 2"
LARGE += " --train-steps 9 --log-every 3"
_LARGE_CARD = 70 * 2**30


def cases(device: str) -> dict:
    line = ON_A_CARD if device == "cuda" else ON_THE_CPU
    kept = scratch() / "our-speed"  # in a file, which outlives a peer's crash
    return {
        "mindtrain": partial(ours, device, line, kept),
        "transformers": partial(peer, "transformers", device, line, kept),
        "mindtrain, gpt-406m": partial(large, device),
        "litgpt": partial(peer, "litgpt", device, line, kept),
    }


def ours(device: str, line: str, kept: Path | None = None) -> str:
    case = _case(device, line)
    rate, found = _measure("mindtrain", case)
    if kept:
        kept.write_text(str(rate))
    return f"{case['model']}: {found}"


def large(device: str) -> str:
    if device != "cuda" or torch.cuda.get_device_properties().total_memory < _LARGE_CARD:
        raise Skipped("needs a card of 80 GB")
    return ours(device, LARGE)


def peer(name: str, device: str, line: str, kept: Path) -> str:
    if not speed.is_installed(name):
        raise Skipped(f"needs {name}")
    if not kept.exists():
        raise Skipped("needs mindtrain's own speed")
    case = _case(device, line)
    rate, found = _measure(name, case)
    ratio = float(kept.read_text()) / rate
    return f"{found}; mindtrain is {ratio:.2f} times that, in a single round"


def _case(device: str, line: str) -> dict:
    require_setting(device, compile="--no-compile" not in line)
    return speed.case_of(speed.parse([*line.split(), "--device", device]))


def _measure(trainer: str, case: dict) -> tuple[float, str]:
    result = measure_what_fits(trainer, case)
    if result is None:
        raise (Failed if trainer == "mindtrain" else Skipped)("out of memory, even with one row")
    rate = statistics.median(result["speeds"])
    notes = [f"{median_and_spread(result['speeds'])} tokens/s", *speed.notes(case, result)]
    return rate, ", ".join(notes + speed.utilisation_notes(case, rate))
