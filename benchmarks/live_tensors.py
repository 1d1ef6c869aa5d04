"""The peak of live tensors: from CUDA's allocator, or on a CPU from live_bytes.c (glibc only)."""

import ctypes
import gc
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def counting_environment() -> Iterator[dict]:
    """For the process that is to be measured."""
    if torch.cuda.is_available():
        yield {}
        return
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("live_bytes.c"), f"{folder}/live_bytes.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        yield {"LD_PRELOAD": library}


def start_counting() -> Callable[[], int]:
    """Returns a function for the peak, above what is alive now, since its own last call."""
    while gc.collect():  # what one collection frees may leave more for the next
        pass
    if torch.cuda.is_available():
        base = torch.cuda.memory_allocated()
    else:
        live, peak = (
            ctypes.c_int64.in_dll(ctypes.CDLL(None), f"{n}_bytes") for n in ("live", "peak")
        )
        base = live.value

    def read() -> int:
        if torch.cuda.is_available():
            highest = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
        else:
            highest, peak.value = peak.value, live.value
        return highest - base

    read()
    return read
