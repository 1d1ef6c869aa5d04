"""Joining the other ranks."""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import card_if_shared
from mindtrain.backends.launcher import Launch
from mindtrain.backends.rendezvous import (
    INTERFACE,
    Meeting,
    choose_interface,
    lasting_store,
    meet,
    no_store_message,
)
from mindtrain.backends.watchdog import exit_now, watchdog
from mindtrain.backends.world import World
from mindtrain.errors import ConfigError, PeerError

# One rank may prepare data or save for hours. A rank that dies is noticed by the watchdog.
_HOST_TIMEOUT = timedelta(days=14)
_SHORTEST_DEVICE_TIMEOUT = 1800
_SECONDS_TO_NAME_THE_ABSENT = 8
_joined: tuple[Meeting, Any] | None = None  # libraries keep references to groups, so these last


@contextmanager
def join_world(
    device: torch.device, launch: Launch, timeout: float = BackendConfig.rank_timeout
) -> Iterator[World]:
    global _joined
    if launch.size == 1:
        yield World(device)
        return
    meeting, hosts = _joined = _joined or _join(device, launch, timeout)
    world = World(device, launch.rank, launch.size, launch.local_size, hosts)
    with watchdog(world, meeting, timeout):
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


def _join(device: torch.device, launch: Launch, timeout: float) -> tuple[Meeting, Any]:
    card = card_if_shared(device, launch)
    # torch's store overruns its timeout, and waits for ever on an open port that says nothing.
    silence = no_store_message(launch, f"no reply within {timeout:g} s")
    with _exiting_after(timeout + _SECONDS_TO_NAME_THE_ABSENT, launch.rank, silence):
        meeting = meet(launch, card, timeout)
    cards = [(member.host, member.card) for member in meeting.members if member.card]
    if len(set(cards)) < len(cards):
        raise ConfigError(
            "Several tasks have the same GPU, and each needs its own. Start one task for each GPU, "
            "as with `srun --gpus-per-task 1`."
        )
    choose_interface(meeting)
    with _connecting(meeting, launch.rank, timeout):
        if not dist.is_initialized():
            # The watchdog comes first, as it can name the rank that the others wait for.
            limit = timedelta(seconds=max(2 * timeout, _SHORTEST_DEVICE_TIMEOUT))
            store = lasting_store(meeting, launch.rank, limit)
            _initialise(device, store, launch.rank, launch.size, limit)
        hosts = dist.new_group(backend="gloo", timeout=_HOST_TIMEOUT)
        dist.all_reduce(torch.zeros(1), group=hosts)
    return meeting, hosts


@contextmanager
def _connecting(meeting: Meeting, rank: int, timeout: float) -> Iterator[None]:
    """A group has one timeout for connecting and for its collectives, which must be long."""
    addresses = ", ".join(dict.fromkeys(f"{m.host} ({m.address})" for m in meeting.members))
    advice = (
        f"the ranks on {addresses} met, but cannot connect to one another. Set {INTERFACE} (here "
        f"{os.environ.get(INTERFACE, 'unset')}), and with GPUs NCCL_SOCKET_IFNAME, to the "
        "interface that leads to the other hosts, and open all TCP ports between them."
    )
    try:
        with _exiting_after(timeout, rank, advice):
            yield
    except RuntimeError as error:
        raise PeerError(f"{advice}\n{error}") from None


@contextmanager
def _exiting_after(seconds: float, rank: int, message: str) -> Iterator[None]:
    timer = threading.Timer(seconds, exit_now, (rank, message))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _initialise(
    device: torch.device, store: Any, rank: int, size: int, timeout: timedelta | None = None
) -> None:
    backend, card = ("nccl", device) if device.type == "cuda" else ("gloo", None)
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, device_id=card, timeout=timeout
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
