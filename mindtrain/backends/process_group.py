"""Joining the other ranks."""

import atexit
import functools
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mindtrain.backends.launcher import Launch
from mindtrain.backends.watchdog import watchdog
from mindtrain.backends.world import World

# One rank may prepare data or save for hours. A rank that dies is noticed by the watchdog.
_HOST_TIMEOUT = timedelta(days=14)


@contextmanager
def join_world(device: torch.device, launch: Launch) -> Iterator[World]:
    if launch.size == 1:
        yield World(device)
        return
    hosts, watchdogs = _host_groups(device, launch)
    world = World(device, launch.rank, launch.size, launch.local_size, hosts)
    with watchdog(world, watchdogs):
        yield world


def require_process_group(world: World) -> None:
    """For a library that needs a group even on one device. It opens no rendezvous port."""
    if not dist.is_initialized():
        _initialise(world.device, dist.HashStore(), rank=0, size=1)


def norm_over_ranks(local_norm: torch.Tensor, group: Any = None) -> torch.Tensor:
    """Of a vector that the ranks each hold a part of. It stays on the device."""
    square = local_norm.square()
    dist.all_reduce(square, group=group)
    return square.sqrt()


def release_sent_tensors(device: torch.device) -> None:
    """NCCL holds a tensor until its watchdog has seen it sent, and another collective starts."""
    if device.type == "cuda":
        group: Any = dist.group.WORLD
        group._wait_for_pending_works()
        dist.all_reduce(torch.zeros(1, device=device))


@functools.cache  # libraries keep references to groups, so these last as long as the process
def _host_groups(device: torch.device, launch: Launch) -> tuple[Any, Any]:
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://"))
        _initialise(
            device, dist.PrefixStore(_agree_on_attempt(store, rank, size), store), rank, size
        )
    hosts, watchdogs = (dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT) for _ in range(2))
    return hosts, watchdogs


def _initialise(device: torch.device, store: Any, rank: int, size: int) -> None:
    cuda = device.type == "cuda"
    backend = "nccl" if cuda else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, device_id=device if cuda else None
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _agree_on_attempt(store: Any, rank: int, size: int) -> str:
    """A name for this start of the job.

    torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    Each rank asks under a fresh key, so no answer from an earlier attempt can reach it.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"mindtrain/asks/{rank}", name)
        name = store.get(f"mindtrain/answer/{name}").decode()
        store.add(f"mindtrain/joined/{name}", 1)
        return name
    while store.add(f"mindtrain/joined/{name}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"mindtrain/answer/{store.get(f'mindtrain/asks/{other}').decode()}", name)
        time.sleep(0.02)
    return name
