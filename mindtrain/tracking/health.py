"""Whether a run has diverged, as far as its records show."""

import math
from collections.abc import Iterable

from mindtrain.tracking.metrics_file import Record

# These are multiples of an untrained model's loss, or of the first step's if that was higher.
_GOOD, _TOO_HIGH, _TOO_HIGH_HELD_OUT = 1.05, 1.5, 3.0


class Health:
    def __init__(self, vocab_size: int | None, records: Iterable[Record] = ()) -> None:
        """Without a vocabulary, the loss has no known scale, and need only be finite."""
        self._guessing = math.log(vocab_size) if vocab_size else math.inf
        self.first_loss = self.latest_loss = math.nan
        self.high_since: int | None = None  # the step from which every loss has been too high
        self.is_broken = False  # as the latest record shows, which is an evaluation
        self.shown_loss = math.nan  # the latest that was too high
        self._is_good: dict[int, bool] = {}  # by the step that made the weights
        for record in records:
            self.observe(record)

    @property
    def _base(self) -> float:
        return max(self._guessing, self.first_loss)  # A NaN in second place is passed over.

    @property
    def is_sound(self) -> bool:
        return self.high_since is None and not self.is_broken

    def observe(self, record: Record) -> None:
        if "loss" in record:
            self._observe_step(record["step"], _number(record["loss"]))
            if not math.isfinite(_number(record.get("grad_norm", 0))):
                self._is_good[record["step"] - 1] = False
        elif "val_loss" in record and record["step"]:
            loss = _number(record["val_loss"])
            # A model that knows its text by heart can be this bad on any other.
            is_memorised = self.latest_loss < self.first_loss / 2
            factor = _TOO_HIGH if self.high_since else _TOO_HIGH_HELD_OUT
            limit = math.inf if is_memorised else factor * self._base
            self.is_broken = not (math.isfinite(loss) and loss <= limit)
            if self.is_broken or loss <= _GOOD * self._base:
                self._is_good[record["step"]] = not self.is_broken
            if self.is_broken and not self.high_since:
                self.shown_loss = loss

    def _observe_step(self, step: int, loss: float) -> None:
        if not math.isfinite(self.first_loss):
            self.first_loss = loss
        is_high = not (math.isfinite(loss) and loss <= _TOO_HIGH * self._base)
        self.high_since = (self.high_since or step) if is_high else None
        self.latest_loss, self.is_broken = loss, False
        self.shown_loss = loss if is_high else self.shown_loss
        # A step's loss is that of the weights before its update.
        self._is_good[step - 1] = not is_high and loss <= _GOOD * self._base

    def last_good(self, saved_steps: Iterable[int]) -> int | None:
        """Returns the newest whose next loss was good, or else the newest whose last one was."""
        steps, known = sorted(saved_steps, reverse=True), self._is_good

        def is_confirmed(step: int) -> bool:
            return known.get(min((s for s in known if s >= step), default=-1), False)

        def is_likely(step: int) -> bool:
            return known.get(max((s for s in known if s <= step), default=-1), False)

        return next(filter(is_confirmed, steps), None) or next(filter(is_likely, steps), None)


def _number(value: object) -> float:
    """A saved value that was not finite is null."""
    return value if isinstance(value, int | float) else math.nan
