"""A watchdog that ends every rank soon after one has failed.

A launcher ends the ranks on its own node. On other nodes, a rank inside an NCCL collective would
wait for its timeout. So the ranks form a ring: each has a thread that waits for one message from
the rank before it, which names the rank that failed, if any, and is passed on at once.
"""

import itertools
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from mindtrain.backends.world import World
from mindtrain.errors import PeerError

_GRACE_SECONDS = 10  # for this rank to fail by itself, with the better message
_BROKEN_LINK = re.compile("Connection (closed|reset) by peer|Broken pipe")
_NO_FAILURE = -1
_tags = itertools.count()


@contextmanager
def watchdog(world: World, group: Any) -> Iterator[None]:
    tag, has_exited = next(_tags), threading.Event()
    before, after = (world.rank - 1) % world.size, (world.rank + 1) % world.size

    only_once = threading.Lock()

    def tell_next(failed_rank: int) -> None:
        if only_once.acquire(blocking=False):
            with suppress(RuntimeError):
                dist.send(torch.tensor([failed_rank]), after, group=group, tag=tag)

    def watch() -> None:
        failed = torch.tensor([before])  # stays so if the link breaks
        with suppress(RuntimeError):
            dist.recv(failed, before, group=group, tag=tag)
        if failed == _NO_FAILURE:
            return
        tell_next(int(failed))
        if not has_exited.wait(_GRACE_SECONDS):
            print(
                f"rank {world.rank}: stopping, as rank {int(failed)} has failed.", file=sys.stderr
            )
            os._exit(1)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    world.barrier()
    succeeded = False
    try:
        yield
        world.barrier()
        succeeded = True
    except RuntimeError as error:
        if _BROKEN_LINK.search(str(error)):
            raise PeerError(
                "stopping, as another rank has failed. Its error is the cause."
            ) from error
        raise
    finally:
        has_exited.set()
        tell_next(_NO_FAILURE if succeeded else world.rank)
        watcher.join(timeout=None if succeeded else 1)
