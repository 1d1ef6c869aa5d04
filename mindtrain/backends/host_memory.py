"""The host's memory: how much is free, and what pinning it costs."""

import mmap
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
import torch
from torch import Tensor

# For each version of cgroups: its limit, its usage, and the statistics of its page cache.
_V2 = "memory.max", "memory.current", ("active_file", "inactive_file")
_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")


def free_host_memory() -> int:
    """What the machine, and every control group that this process is in, can still give."""
    return min([psutil.virtual_memory().available, *room_in_cgroups(Path("/"))])


def room_in_cgroups(root: Path) -> Iterator[int]:
    """Each limit, less the usage that cannot be reclaimed. Page cache can be."""
    for folder, (limit_file, usage_file, cache_keys) in _cgroups(root):
        with suppress(OSError, ValueError):  # a group without a limit has no file, or says "max"
            limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
            statistics = map(str.split, (folder / "memory.stat").read_text().splitlines())
            cache = sum(int(size) for key, size in statistics if key in cache_keys)
            yield max(0, limit - max(0, usage - cache))


def _cgroups(root: Path) -> Iterator[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    """This process's group and all above it: Slurm puts the limit on the job, not on the task.

    A container may see its own group as the root, under a path that is the host's. Then only the
    last folder exists.
    """
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
                own = PurePosixPath(path.lstrip("/"))
                for group in (own, *own.parents):
                    yield mount / group, _V1 if controllers else _V2


def pinned_copy(tensor: Tensor) -> Tensor:
    return pinned_empty(tensor.shape, tensor.dtype).copy_(tensor)


def pinned_empty(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """For a buffer that lasts the whole run. Unlike `pin_memory`, it takes only its own size."""
    pages, cuda = mmap.mmap(-1, max(shape.numel() * dtype.itemsize, 1)), torch.cuda.cudart()
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    address = storage.data_ptr()
    torch.cuda.check_error(int(cuda.cudaHostRegister(address, len(pages), 0)))
    # The finalizer holds the pages, so that they are unpinned before they are unmapped.
    weakref.finalize(storage, lambda _: cuda.cudaHostUnregister(address), pages).atexit = False
    return torch.empty(0, dtype=dtype).set_(storage)[: shape.numel()].view(shape)


def pinned_bytes(size: int) -> int:
    """What `pin_memory` takes for a tensor: torch's allocator rounds up to a power of two."""
    return size and 1 << (size - 1).bit_length()
