"""The plan's tensors against the peak of a real fit: the allocator's, or on a CPU malloc's."""

import platform
import shutil
from functools import partial

from benchmarks import planner
from benchmarks.gpu_check.results import Failed, Skipped
from benchmarks.gpu_check.runs import forget_earlier_runs, new_folder, require_setting
from benchmarks.harness import in_fresh_process
from benchmarks.live_tensors import counting_environment
from mindtrain.console import format_bytes

TOLERANCE = 0.05
# Rows × length × accumulation, and flags. Large presets are cut in depth to keep this short.
_SMALL = "--model minimind2-small --amp --backend.tf32"
ON_A_CARD = {
    "bf16": f"32x512x2 {_SMALL}",
    "recomputed": f"32x512x2 {_SMALL} --grad-checkpointing block",
    "fp32": "16x512x1 --model minimind2-small",
    "MoE": "16x512x2 --model minimind2-moe --num-layers 2 --amp",
    "GPT-2": "8x1024x2 --model gpt-406m --num-layers 2 --vocab-size 6400 --amp",
    "compiled": f"32x512x2 {_SMALL} --compile",
}
ON_THE_CPU = {"fp32": "16x128x1 --model tiny"}


def cases(device: str) -> dict:
    lines = ON_A_CARD if device == "cuda" else ON_THE_CPU
    return {name: partial(check, device, line) for name, line in lines.items()}


def check(device: str, line: str) -> str:
    require_setting(device, compile="--compile" in line)
    measure = _on_a_card if device == "cuda" else _on_the_cpu
    peaks = measure(f"{line} --device {device}", str(new_folder()))
    error = peaks["predicted"] / peaks["training"] - 1
    found = (
        f"planned {format_bytes(peaks['predicted'])}, used {format_bytes(peaks['training'])}: "
        f"{error:+.1%} (limit {TOLERANCE:.0%}) for `{line}`"
    )
    if abs(error) > TOLERANCE:
        raise Failed(found)
    return found


def _on_a_card(line: str, folder: str) -> dict:
    forget_earlier_runs()
    return planner.measure(line, folder)


def _on_the_cpu(line: str, folder: str) -> dict:
    if not (shutil.which("cc") and platform.libc_ver()[0] == "glibc"):
        raise Skipped("needs a C compiler and glibc, to count a CPU's tensors")
    with counting_environment() as env:
        return in_fresh_process("benchmarks.planner", {"cases": [line], "folder": folder}, env)[0]
