"""Producing items ahead of their use."""

import contextlib
import queue
import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int = 2) -> Generator[T, None, None]:
    """The same items and the same exception, from a thread that ends when this is closed."""
    ready: queue.Queue[tuple[T] | BaseException] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        while not closed.is_set():
            try:
                ready.put((next(items),))
            except BaseException as error:
                ready.put(error)
                return

    thread = threading.Thread(target=produce, name="mindtrain-prefetch", daemon=True)
    thread.start()
    try:
        while isinstance(result := ready.get(), tuple):
            yield result[0]
        if not isinstance(result, StopIteration):
            raise result
    finally:
        closed.set()
        # The thread puts one more item at most, and needs room for it.
        with contextlib.suppress(queue.Empty):
            ready.get_nowait()
        # At interpreter exit a daemon thread is frozen, and would be waited for in vain.
        thread.join(timeout=1)
