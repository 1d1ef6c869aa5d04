"""Reasons to stop early: a signal, the time limit, or gradients that are no longer finite."""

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
from mindtrain.console import say
from mindtrain.errors import MindtrainError
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.metrics import LazyRecord

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT")]
_ONE_KEY_PRESS_SECONDS = 1  # a launcher passes on the Ctrl-C that the terminal has sent already
_PATIENCE_SECONDS = 5  # of the 30 that launchers allow; the rest is for saving
_ON_A_SIGNAL = "on a signal"


class Abandoned(Exception):
    """Leaves a step or an evaluation, on all ranks. The state is still that of the last step."""


class GracefulStop(Callback):
    """Stops all ranks after the same step: on a signal, at the deadline, or when asked to."""

    takes_lazy_records = True

    def __init__(self, deadline: float | None, handlers: ExitStack) -> None:
        """The deadline is on the clock of time.monotonic. `handlers` restores those of signals."""
        self._deadline, self._handlers = deadline, handlers
        self._signalled_at: float | None = None
        self._are_steps_long = True  # until one has been timed

    def on_start(self, trainer: Trainer) -> None:
        self._last_step_end, self._last_interval = time.monotonic(), 0.0
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                if number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:  # nohup
                    continue
                before = signal.signal(number, partial(self._on_signal, trainer))
                self._handlers.callback(signal.signal, number, before or signal.SIG_DFL)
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
        waited = time.monotonic() - self._signalled_at if self._signalled_at else 0
        return waited > _PATIENCE_SECONDS

    def _abandon_if_overdue(self, trainer: Trainer) -> None:
        if trainer.run.world.any(self._is_overdue()):
            trainer.was_abandoned, trainer.stop_reason = True, _ON_A_SIGNAL
            raise Abandoned

    def _on_signal(self, trainer: Trainer, number: int, frame: Any) -> None:
        now = time.monotonic()
        if self._signalled_at is None:
            self._signalled_at, trainer.interrupted = now, True
            name = signal.Signals(number).name
            note = f"\n{name}: saving and stopping. Ctrl-C quits without.\n"
            with suppress(OSError):  # it cannot use print, which the signal may have interrupted
                os.write(2, note.encode() if trainer.rank == 0 else b"")
        elif number == signal.SIGINT and now - self._signalled_at > _ONE_KEY_PRESS_SECONDS:
            raise KeyboardInterrupt

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        now = time.monotonic()
        # The shorter of two intervals, so that compiling or evaluating is not taken for a step.
        interval = now - self._last_step_end
        step_seconds = min(interval, self._last_interval)
        self._last_step_end, self._last_interval = now, interval
        is_late = self._deadline is not None and now + step_seconds > self._deadline
        reasons = {_ON_A_SIGNAL: trainer.interrupted, "at the time limit": is_late}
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


class DivergenceGuard(Callback):
    """Ends a run that only skips steps. It looks only when the record was read anyway."""

    takes_lazy_records = True

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        # An fp16 loss scale may have to halve many times before it fits.
        limit = 20 if trainer.run.backend.config.precision == "fp16" else 5
        if record.is_read and (count := int(trainer.meter.skipped_in_a_row)) >= limit:
            error = MindtrainError(
                f"The gradient was not finite in the last {count} steps, so the run has stopped. "
                "Its checkpoints are untouched, but the newest may hold the weights that diverged. "
                "Give --resume the one before it, with a lower --lr or --grad-clip, or with bf16 "
                "in place of fp16. `mindtrain verify` checks the settings."
            )
            error.on_every_rank = True
            raise error

    def on_end(self, trainer: Trainer) -> None:
        if trainer.meter.skipped_in_a_row:
            say("Warning: the last gradient was not finite, so the run may have diverged.")
