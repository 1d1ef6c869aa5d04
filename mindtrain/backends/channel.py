"""Messages between the ranks' hosts, for a thread that works beside training."""

import functools
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from mindtrain.backends.world import World

T = TypeVar("T")
SIDE_GROUP = "side_channel"
_TIMEOUT = timedelta(days=14)  # a disk may be slow, and the watchdog notices a rank that dies


class SideChannel:
    """It has a group of its own, since two threads cannot share one. Making it is collective."""

    def __init__(self, world: World) -> None:
        self.rank, self.size = world.rank, world.size
        self._group = _group() if world.size > 1 else None

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self._group is not None:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def send_to_first(self, value: Any) -> None:
        dist.send_object_list([value], dst=0, group=self._group)

    def receive(self, rank: int) -> Any:
        received = [None]
        dist.recv_object_list(received, src=rank, group=self._group)
        return received[0]


@functools.cache
def _group() -> Any:
    return dist.new_group(backend="gloo", timeout=_TIMEOUT, group_desc=SIDE_GROUP)
