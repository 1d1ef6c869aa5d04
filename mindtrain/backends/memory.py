"""A device's memory: what is free, what was used, and running out."""

import ctypes
import gc
import os
import platform
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from mindtrain.backends.host_memory import free_host_memory
from mindtrain.backends.world import World

_SMALLEST_CUDA_CONTEXT = 250 * 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
KEEP_FREED_PAGES = ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_THRESHOLD, 2**25))
_KEEP_SMALL_BLOCKS = ((_M_TRIM_THRESHOLD, 2**24), (_M_MMAP_THRESHOLD, 2**20 + 2**12))
_RETURN_FREED_PAGES = ((_M_TRIM_THRESHOLD, 2**17), (_M_MMAP_THRESHOLD, 2**16))
# glibc's settings cannot be read. It comes to these by itself, once large blocks are freed.
_USUAL_MALLOC = ((_M_TRIM_THRESHOLD, 2**26), (_M_MMAP_THRESHOLD, 2**25))
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|_STATUS_ALLOC_FAILED")
_earlier_parameters: list[weakref.ref[torch.nn.Parameter]] = []


def free_memory(world: World) -> int:
    """What one rank can use in all, on CUDA with what it holds already, which a plan counts."""
    if world.device.type == "cuda":
        held = torch.cuda.memory_reserved(world.device) + _SMALLEST_CUDA_CONTEXT
        return torch.cuda.mem_get_info(world.device)[0] + held
    if world.device.type == "mps":
        return torch.mps.recommended_max_memory()
    return free_host_memory() // world.node_size


def unused_memory(device: torch.device) -> int:
    """What this process can still allocate there."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return free_host_memory()


def hold_memory_under(device: torch.device, budget: int, predicted: int, runtime: int) -> None:
    """Left alone, an allocator keeps freed memory, and can grow well past what is in use."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, (budget - runtime) / total), device)
    elif device.type == "cpu" and predicted > budget / 2:
        _tune_malloc(_RETURN_FREED_PAGES)


def reuse_freed_memory(device: torch.device, sparingly: bool = False) -> None:
    """glibc would give freed tensors back to the system, and fault them in again every step.

    `sparingly` is for a run that has asked to save memory. Only its small tensors are reused.
    """
    if device.type == "cpu" and not _user_tunes_malloc():
        _tune_malloc(_KEEP_SMALL_BLOCKS if sparingly else KEEP_FREED_PAGES)


@contextmanager
def restoring_allocators(device: torch.device) -> Iterator[None]:
    """Undoes `hold_memory_under` and `reuse_freed_memory`."""
    cap = torch.cuda.get_per_process_memory_fraction(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        if cap is not None:
            torch.cuda.set_per_process_memory_fraction(cap, device)
        elif device.type == "cpu" and not _user_tunes_malloc():
            _tune_malloc(_USUAL_MALLOC)


def _user_tunes_malloc() -> bool:
    return any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)


def _tune_malloc(options: tuple[tuple[int, int], ...]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options:
            ctypes.CDLL(None).mallopt(option, value)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def release_cached_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()  # what was freed is no part of the coming peak


def note_model(model: torch.nn.Module) -> None:
    """Lets the next run see whether this model is still in memory."""
    _earlier_parameters[:] = map(weakref.ref, model.parameters())


def reset_peak_memory() -> None:
    """Frees what earlier runs of this process left, so that a run reports its own peak."""
    # A full collection takes a third of a second, so it runs only if there is something to free.
    if torch.cuda.is_initialized() or any(ref() is not None for ref in _earlier_parameters):
        release_cached_memory()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    with suppress(OSError):  # only Linux can reset the peak of the resident set
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory(device: torch.device) -> dict[str, int]:
    """On CUDA, allocated and reserved. Elsewhere the process's resident set."""
    if device.type == "cuda":
        return {
            "peak_memory_bytes": torch.cuda.max_memory_allocated(device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    if device.type == "mps":
        return {"peak_memory_bytes": torch.mps.driver_allocated_memory()}
    return {"peak_memory_bytes": _peak_resident_bytes()}


def _peak_resident_bytes() -> int:
    if sys.platform == "linux":  # getrusage would include the parent's peak
        status = Path("/proc/self/status").read_text()
        if match := re.search(r"VmHWM:\s*(\d+) kB", status):
            return int(match[1]) * 1024
    memory = psutil.Process().memory_info()
    return getattr(memory, "peak_wset", memory.rss)
