"""The thread that runs the engine, and the jobs by which the event loop talks to it."""

import asyncio
import ctypes
import math
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from torch import Tensor

from mindtrain.backends.devices import choose_device
from mindtrain.console import say
from mindtrain.generation.engine import NOT_FINITE, Engine
from mindtrain.generation.request import Completion, Request, Update
from mindtrain.server.protocol import ApiError

Weights = Iterable[tuple[str, Tensor]]
_OMP_PAUSE_SOFT = 1


def _release_openmp_threads() -> None:
    """Ends those that this thread started, as it loaded weights.

    With more threads than cores, even idle ones, GNU's OpenMP lets the engine's sleep between
    operators. On a CPU, that costs a tenth of the speed.
    """
    if sys.platform == "linux":
        with suppress(AttributeError):  # This torch has no OpenMP.
            ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)


class Job:
    """One HTTP request's completions. Each update comes with the index of its choice."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests, self.completions = requests, list[Completion]()
        self.fingerprint: str | None = None  # of the weights that it ran on
        self.updates: asyncio.Queue[tuple[int, Update] | ApiError] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def deliver(self, item: tuple[int, Update] | ApiError) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self.updates.put_nowait, item)


class Worker:
    """Any thread may call its public methods. They only leave an order for the engine's."""

    def __init__(self, engine: Engine, fingerprint: str | None) -> None:
        self.engine, self.fingerprint = engine, fingerprint
        self.failed_at = -math.inf  # by time.monotonic, unless a later pass has worked
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._owners: dict[Completion, tuple[Job, int]] = {}
        self._new: list[Job] = []
        self._next_weights: tuple[Weights, str] | None = None
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    def __enter__(self) -> "Worker":
        _release_openmp_threads()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._orders.put(None)
        self._thread.join()

    @property
    def waiting(self) -> int:
        return len(self.engine.scheduler.waiting) + sum(len(job.requests) for job in self._new[:])

    def submit(self, job: Job) -> None:
        self._orders.put(lambda: self._new.append(job))

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._cancel, job))

    def abort(self, error: ApiError) -> None:
        self._orders.put(partial(self._abort, error))

    def swap_weights(self, weights: Weights, fingerprint: str) -> None:
        """Requests under way end on the old weights, and new ones wait until then."""
        _release_openmp_threads()
        self._orders.put(partial(setattr, self, "_next_weights", (weights, fingerprint)))

    def _work(self) -> None:
        choose_device(str(self.engine.device))  # Each thread has its own current card.
        while self._take_orders():
            try:
                self._step()
            except Exception as error:  # The server outlives a pass that ran out of memory, say.
                say(f"The engine failed:\n{traceback.format_exc()}")
                self.failed_at, kind = time.monotonic(), type(error).__name__
                self._abort(ApiError(500, f"The engine failed ({kind}). See the server's log."))

    def _take_orders(self) -> bool:
        """Waits until there is work. Returns false when it is time to stop."""
        while not (self._orders.empty() and (self._owners or self._new or self._next_weights)):
            if (order := self._orders.get()) is None:
                return False
            order()
        return True

    def _step(self) -> None:
        if self._next_weights and not self._owners:
            (weights, fingerprint), self._next_weights = self._next_weights, None
            self.engine.load_weights(weights)
            self.fingerprint = fingerprint
            say(f"Now serving {fingerprint}.")
        while self._new and not self._next_weights:
            job = self._new[0]
            job.fingerprint = self.fingerprint
            for index, request in enumerate(job.requests):
                job.completions.append(completion := self.engine.submit(request))
                self._owners[completion] = job, index
            del self._new[0]
        for update in self.engine.step():
            job, index = self._owners[update.completion]
            job.deliver(ApiError(500, NOT_FINITE) if update.finish == "error" else (index, update))
            if update.finish:
                del self._owners[update.completion]
        self.failed_at = -math.inf

    def _abort(self, error: ApiError) -> None:
        for job in {*self._new, *(job for job, _ in self._owners.values())}:
            job.deliver(error)
            self._cancel(job)

    def _cancel(self, job: Job) -> None:
        if job in self._new:
            self._new.remove(job)
        for completion in job.completions:
            self.engine.cancel(completion)
            self._owners.pop(completion, None)
