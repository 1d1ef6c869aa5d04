"""A watchdog that names a rank that has failed or hangs, and then ends every rank.

Each rank posts its status in a small store of its own. torch serves that from a C++ thread, so a
rank answers even while a library holds Python's lock, and is silent only if it is stopped or cut
off. Ranks 0 and 1 read every rank's status and judge. The others read those two.
"""

import json
import os
import re
import selectors
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from mindtrain.backends.channel import SIDE_GROUP
from mindtrain.backends.rendezvous import INTERFACE, Meeting, serve_store
from mindtrain.backends.world import World
from mindtrain.errors import MindtrainError, PeerError

_TICK_SECONDS = 0.5
_GRACE_SECONDS = 5  # for the verdict to spread, and for this rank to fail with a better message
_JUDGES = 2  # so that one is left when the other hangs
_BROKEN_LINK = re.compile("Connection (closed|reset) by peer|Broken pipe")
_is_expected_to_keep_up = [False]  # a stack


class Status(NamedTuple):
    collectives: int  # begun so far: the rank with the fewest is the one that the others wait for
    must_keep_up: bool
    verdict: str


@contextmanager
def keeping_up(is_expected: bool = True) -> Iterator[None]:
    """Whether this rank counts as hung if the others wait long for it here. By default not."""
    _is_expected_to_keep_up.append(is_expected)
    try:
        yield
    finally:
        _is_expected_to_keep_up.pop()


@contextmanager
def _excusing_the_compiler() -> Iterator[None]:
    from torch._dynamo.callback import callback_handler as handler

    start = handler.register_start_callback(lambda _: _is_expected_to_keep_up.append(False))
    end = handler.register_end_callback(lambda _: _is_expected_to_keep_up.pop())  # type: ignore[arg-type]
    try:
        yield
    finally:
        with suppress(ValueError):  # torch.compiler.reset has removed them
            handler.remove_start_callback(start)
            handler.remove_end_callback(end)


def exit_now(rank: int, message: str) -> None:
    """For a thread that cannot raise in the main one, which may wait in a collective."""
    with suppress(OSError):
        os.write(2, f"rank {rank}: error: {message}\n".encode())
    os._exit(1)


@contextmanager
def watchdog(world: World, meeting: Meeting, timeout: float) -> Iterator[None]:
    with _Watchdog(world, meeting, timeout) as dog, _excusing_the_compiler():
        try:
            yield
            world.barrier()
        except RuntimeError as error:
            if not _BROKEN_LINK.search(str(error)):
                raise
            raise PeerError(dog.wait_for_verdict()) from error
        except MindtrainError as error:
            if error.on_every_rank:  # rank 0 alone reports it, and may be the last to get here
                with suppress(RuntimeError):
                    world.barrier()
                    dog.leave_together()
            raise
        dog.leave_together()


class _Watchdog(ExitStack):
    def __init__(self, world: World, meeting: Meeting, timeout: float) -> None:
        super().__init__()
        self._world, self._timeout, self._verdict = world, timeout, ""
        self._names = [f"rank {rank} on {m.host}" for rank, m in enumerate(meeting.members)]
        self._has_stopped = threading.Event()
        self._store, place = serve_store(meeting.address)
        self._statuses = {world.rank: self._post_status()}
        places = world.gather(place)
        peers = range(world.size if world.rank < _JUDGES else _JUDGES)
        self._peers = {rank: self._connect(rank, places[rank]) for rank in peers}
        world.barrier()
        # Time is counted in ticks, which do not pass while the whole job is suspended.
        self._ticks, self._asked = 0, (world.rank, 0)  # which rank is being read, and since when
        self._threads = [threading.Thread(target=f, daemon=True) for f in (self._read, self._judge)]
        for thread in self._threads:
            thread.start()
        self.callback(delattr, self, "_store")  # closing it tells the others of a failure
        self.callback(self.stop)

    def _connect(self, rank: int, place: tuple[str, int]) -> tuple[socket.socket, Any]:
        """The plain socket shows that the rank has gone, which torch says with a stack trace."""
        try:
            link = self.enter_context(socket.create_connection(place, self._timeout))
        except OSError as error:
            raise PeerError(
                f"cannot reach {self._names[rank]} at {place[0]} ({error.strerror or error}). "
                f"Open all TCP ports between the hosts, or set MASTER_ADDR and {INTERFACE} to a "
                "network that they share."
            ) from None
        return link, dist.TCPStore(*place, timeout=timedelta(days=14))

    def stop(self) -> None:
        self._has_stopped.set()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def leave_together(self) -> None:
        self.stop()
        self._world.barrier()  # no store closes while another rank still reads it

    def wait_for_verdict(self) -> str:
        time.sleep(4 * _TICK_SECONDS)  # a rank that left sooner could be taken for the cause
        return self._verdict or "stopping, as another rank has failed. Its error is the cause."

    def _post_status(self) -> Status:
        collectives = 0
        for group in list(dist.distributed_c10d._world.pg_map):
            if group.group_desc == SIDE_GROUP:  # its counts differ between healthy ranks
                continue
            with suppress(RuntimeError):  # only gloo and NCCL count theirs
                collectives += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
        status = Status(collectives, _is_expected_to_keep_up[-1], self._verdict)
        self._store.set("status", json.dumps(status))
        return status

    def _blame(self, rank: int, what: str) -> None:
        self._verdict = self._verdict or f"stopping, as {self._names[rank]} {what}"

    def _read(self) -> None:
        while not (self._has_stopped.wait(_TICK_SECONDS) or self._verdict):
            for rank, (link, store) in self._peers.items():
                self._asked = rank, self._ticks
                status = None
                with suppress(dist.DistError), selectors.DefaultSelector() as closed:
                    closed.register(link, selectors.EVENT_READ)
                    if not closed.select(0):
                        status = Status(*json.loads(store.get("status")))
                if status is None:
                    return self._blame(rank, "has failed. Its error is the cause.")
                self._statuses[rank], self._verdict = status, self._verdict or status.verdict

    def _judge(self) -> None:
        limit = max(self._timeout / _TICK_SECONDS, 4)
        advice = f"for {self._timeout:g} s (--rank-timeout)"
        last_counts: dict[int, int] = {}
        unchanged_since = 0
        while not self._post_status().verdict:
            if self._has_stopped.wait(_TICK_SECONDS):
                return
            self._ticks += 1
            rank, since = self._asked
            if self._ticks - since > limit:
                self._blame(rank, f"has not answered {advice}. It is stopped, or cut off.")
            statuses = self._statuses.copy()
            counts = {rank: status.collectives for rank, status in statuses.items()}
            last = min(counts, key=counts.__getitem__)
            is_waited_for = len(counts) == self._world.size and counts[last] < max(counts.values())
            if counts != last_counts or not (is_waited_for and statuses[last].must_keep_up):
                last_counts, unchanged_since = counts, self._ticks
            elif self._ticks - unchanged_since > limit + 2:  # a silent rank is named as that
                self._blame(last, f"hangs: the others have waited for it {advice}.")
        if f"{self._names[self._world.rank]} hangs" in self._verdict:
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            with suppress(OSError):
                stack = "".join(traceback.format_stack(frame, limit=8))
                os.write(2, f"rank {self._world.rank} hangs here:\n{stack}".encode())
        if not self._has_stopped.wait(_GRACE_SECONDS):
            exit_now(self._world.rank, self._verdict)
