"""Reasons to stop early: a signal, the time limit, or gradients that are no longer finite."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.world import World
from mindtrain.errors import MindtrainError

_SIGNALS = [
    getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)
]
_ONE_KEY_PRESS_SECONDS = 1  # a launcher passes on the Ctrl-C that the terminal has sent already


class StopRequests:
    def __init__(self, world: World, deadline: float | None) -> None:
        """`deadline` is on time.monotonic's clock."""
        self.reason = ""
        self._world, self._deadline = world, deadline
        self._signalled_at: float | None = None
        self._last_boundary, self._last_interval = time.monotonic(), 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        may_handle = threading.current_thread() is threading.main_thread()
        before = {
            number: signal.signal(number, self._on_signal) for number in _SIGNALS if may_handle
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at = now
            note = (
                f"\n{signal.Signals(number).name}: saving after this step. Ctrl-C quits without.\n"
            )
            with suppress(OSError):  # not by print, which the signal may have interrupted
                os.write(2, note.encode() if self._world.rank == 0 else b"")
        elif number == signal.SIGINT and now - self._signalled_at > _ONE_KEY_PRESS_SECONDS:
            raise KeyboardInterrupt

    def agreed(self) -> bool:
        """At a step boundary: whether any rank must stop. Collective, on the hosts."""
        now = time.monotonic()
        # The shorter of two, so that compiling or an evaluation is not taken for a step.
        interval = now - self._last_boundary
        step_seconds = min(interval, self._last_interval)
        self._last_boundary, self._last_interval = now, interval
        late = self._deadline is not None and now + step_seconds > self._deadline
        votes = torch.tensor([int(self._signalled_at is not None), int(late)])
        signalled, out_of_time = self._world.sum(votes).numpy()
        self.reason = "on a signal" if signalled else "at the time limit" if out_of_time else ""
        return bool(self.reason)


class SkippedSteps:
    """Counted on the device, and read only when a record is due."""

    def __init__(self, so_far: int, device: torch.device, precision: str) -> None:
        self._total = torch.tensor(so_far, device=device)
        self._in_a_row = torch.tensor(0, device=device)
        self._limit = 20 if precision == "fp16" else 5  # a loss scale may have to halve many times

    def add(self, applied: Tensor) -> None:
        skipped = ~applied.to(self._total.device)
        self._total += skipped
        self._in_a_row = (self._in_a_row + 1) * skipped

    @property
    def total(self) -> int:
        return int(self._total)

    @property
    def recovered(self) -> bool:
        return not self._in_a_row

    def stop_if_stuck(self) -> None:
        if (count := int(self._in_a_row)) >= self._limit:
            error = MindtrainError(
                f"The gradient was not finite in the last {count} steps, so the run has stopped. "
                "Its checkpoints are untouched, but the newest may hold the weights that diverged. "
                "Give --resume the one before it, with a lower --lr or --grad-clip, or with bf16 "
                "in place of fp16. `mindtrain verify` checks the settings."
            )
            error.on_every_rank = True
            raise error
