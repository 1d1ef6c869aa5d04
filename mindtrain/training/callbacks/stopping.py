"""Stopping early with the state whole: on a signal, or at the time limit."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from mindtrain.backends.watchdog import keeping_up
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.metrics import LazyRecord

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT")]
_ONE_KEY_PRESS_SECONDS = 1  # a launcher passes on the Ctrl-C that the terminal has sent already
_PATIENCE_SECONDS = 5  # of the 30 that launchers allow; the rest is for saving
ON_A_SIGNAL, AT_THE_TIME_LIMIT = "on a signal", "at the time limit"


class Abandoned(Exception):
    """Leaves a step or an evaluation, on all ranks. The state is still that of the last step."""


class Signals:
    """Notes a signal to stop, until `handlers` is closed. A second Ctrl-C quits at once."""

    def __init__(
        self, handlers: ExitStack, rank: int, on_first: Callable[[], None] = lambda: None
    ) -> None:
        self.first_at: float | None = None
        self._rank, self._on_first = rank, on_first
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _SIGNALS:
            if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:  # nohup
                continue
            before = signal.signal(number, self._handle)
            handlers.callback(signal.signal, number, before or signal.SIG_DFL)

    def _handle(self, number: int, frame: Any) -> None:
        now = time.monotonic()
        if self.first_at is None:
            self.first_at = now
            self._on_first()
            name = signal.Signals(number).name
            note = f"\n{name}: saving and stopping. Ctrl-C quits without.\n"
            with suppress(OSError):  # it cannot use print, which the signal may have interrupted
                os.write(2, note.encode() if self._rank == 0 else b"")
        elif number == signal.SIGINT and now - self.first_at > _ONE_KEY_PRESS_SECONDS:
            raise KeyboardInterrupt


class GracefulStop(Callback):
    """Stops all ranks after the same step: on a signal, at the deadline, or when asked to."""

    takes_lazy_records = True

    def __init__(self, deadline: float | None, handlers: ExitStack) -> None:
        """The deadline is on the clock of time.monotonic. `handlers` restores those of signals."""
        self._deadline, self._handlers = deadline, handlers
        self._are_steps_long = True  # until one has been timed

    def on_start(self, trainer: Trainer) -> None:
        self._last_step_end, self._last_interval = time.monotonic(), 0.0
        self._signals = Signals(
            self._handlers, trainer.rank, partial(setattr, trainer, "interrupted", True)
        )
        self._allow_abandoning(trainer)

    def _allow_abandoning(self, trainer: Trainer) -> None:
        run, backend = trainer.run, trainer.run.backend
        inference = backend.inference

        def between_micro_batches() -> None:
            if self._are_steps_long:  # short steps are spared the collective
                self._abandon_if_overdue(trainer)

        @contextmanager
        def abandonable_inference() -> Iterator[Callable[..., Any]]:
            with inference() as model:

                def forward(*arguments: Any, **options: Any) -> Any:
                    self._abandon_if_overdue(trainer)
                    return model(*arguments, **options)

                yield forward

        # In a micro-batch, a model may change its buffers, and a user's objective its state.
        if not (run.plan.model.persistent_buffers or "objective" in run.components):
            trainer.between_micro_batches = between_micro_batches
        if run.collector:
            run.collector.should_stop = self._is_overdue
            run.collector.raise_if_stopped = partial(self._abandon_if_overdue, trainer)
        setattr(backend, "inference", abandonable_inference)  # noqa: B010
        trainer.resources.callback(delattr, backend, "inference")

    def _is_overdue(self) -> bool:
        since = self._signals.first_at
        return bool(since and time.monotonic() - since > _PATIENCE_SECONDS)

    def _abandon_if_overdue(self, trainer: Trainer) -> None:
        if trainer.run.world.any(self._is_overdue()):
            trainer.was_abandoned, trainer.stop_reason = True, ON_A_SIGNAL
            raise Abandoned

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        now = time.monotonic()
        # The shorter of two intervals, so that compiling or evaluating is not taken for a step.
        interval = now - self._last_step_end
        step_seconds = min(interval, self._last_interval)
        self._last_step_end, self._last_interval = now, interval
        is_late = self._deadline is not None and now + step_seconds > self._deadline
        reasons = {ON_A_SIGNAL: trainer.interrupted, AT_THE_TIME_LIMIT: is_late}
        others = {"asked": bool(trainer.should_stop), "long": interval > _PATIENCE_SECONDS}
        votes = trainer.run.world.sum_counts(reasons | others)
        self._are_steps_long = votes.pop("long") > 0
        trainer.should_stop = any(votes.values())
        trainer.is_last_step = trainer.should_stop or trainer.step == trainer.run.stop_at_step
        trainer.stop_reason = next((reason for reason in reasons if votes[reason]), "")

    def on_end(self, trainer: Trainer) -> None:
        if trainer.run.world.any(trainer.interrupted):
            trainer.interrupted = True


def unhurried(callback: Callback) -> Callback:
    """A rank may take any time in this callback's hooks without being taken to hang."""
    for hook in ("on_step", "on_evaluate"):
        setattr(callback, hook, keeping_up(False)(getattr(callback, hook)))
    return callback
