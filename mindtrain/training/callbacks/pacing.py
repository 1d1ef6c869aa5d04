"""Corrects the length of a `--train-for` run when the device turns out faster or slower."""

from __future__ import annotations

import bisect
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindtrain.console import say
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.metrics import LazyRecord
from mindtrain.training.run_folder import write_config

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

# These are shares of the run's time.
_TOLERANCE = 0.04
_CHECK_EVERY = 0.05
_FIRST_CHANGE_AFTER_TIMING, _FIRST_CHANGE_AFTER_A_GUESS = 0.25, 0.02
_MOST_CHANGES = 20


@dataclass(frozen=True)
class Pace:
    deadline: float  # for the last step, on the clock of time.monotonic
    seconds: float  # the whole time that was asked for
    most_steps: float  # More would repeat the text too often.
    is_timed: bool


class Pacer(Callback):
    """Each change goes into the run's config, which therefore still repeats the run exactly."""

    takes_lazy_records = True

    def __init__(self, pace: Pace) -> None:
        self._pace, self._next_check = pace, 1
        self._steps: list[int] = []
        self._times: list[float] = []

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        run, step = trainer.run, trainer.step
        if step < self._next_check or step >= run.total_steps:
            return
        record.get("loss")  # Reading it waits for the device, whose time this is to measure.
        total, self._next_check = run.world.on_first_rank(lambda: self._judge(trainer))
        if total != run.total_steps:
            say(f"At this speed, the time allows {total:,} steps in place of {run.total_steps:,}.")
            run.follow(run.schedule.with_length(total, step))
            run.world.on_first_rank(lambda: write_config(run.out_dir, run.config_yaml))

    def _judge(self, trainer: Trainer) -> tuple[int, int]:
        """Returns the length, and the step after which to look again."""
        pace, step, total, now = self._pace, trainer.step, trainer.total_steps, time.monotonic()
        self._steps.append(step)
        self._times.append(now)
        if len(self._steps) == 1:  # The first step also compiles.
            return total, step + 1
        # The speed is that of the latest third, since a start is slow.
        since = bisect.bisect_right(self._steps, max(self._steps[0], step * 2 // 3)) - 1
        step_seconds = (now - self._times[since]) / (step - self._steps[since])
        share = _FIRST_CHANGE_AFTER_TIMING if pace.is_timed else _FIRST_CHANGE_AFTER_A_GUESS
        has_evidence = now - self._times[0] >= share * pace.seconds or step >= share * total > 4
        is_off = (
            abs(now + (total - step) * step_seconds - pace.deadline) > _TOLERANCE * pace.seconds
        )
        if has_evidence and is_off and len(trainer.run.schedule.earlier_lengths) < _MOST_CHANGES:
            # Even when it is late, the rate needs some steps to come down in.
            least = math.ceil(min(total - step, _TOLERANCE * pace.seconds / step_seconds))
            left = max(least, int((pace.deadline - now) / step_seconds))
            total = max(step + 1, int(min(step + left, pace.most_steps)))
        interval = min(step, _CHECK_EVERY * min(total, pace.seconds / step_seconds))
        return total, step + max(1, int(interval))
