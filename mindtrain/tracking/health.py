"""Whether a run has diverged, as far as its records show."""

import math
from collections.abc import Iterable

from mindtrain.tracking.metrics_file import Record

# These are multiples of an untrained model's loss, or of the run's first if that was higher.
_UNTRAINED, _TOO_HIGH, _TOO_HIGH_HELD_OUT = 1.05, 1.5, 3.0
# A good loss has lost no more than this share of the run's progress, or than a batch's noise.
_SETBACK, _NOISE = 0.25, 1.0
_MARGIN_PER_LOSS = 10  # A ruined model can still rank its pairs right, by a huge margin.


class Health:
    def __init__(self, vocab_size: int | None, records: Iterable[Record] = ()) -> None:
        """Without a vocabulary, the loss has no known scale, and need only be finite."""
        self._guessing = math.log(vocab_size) if vocab_size else math.inf
        self._first = self._latest = self._first_held_out = math.nan
        self._lowest, self._evaluated_step = math.inf, 0  # That evaluation was sound.
        self.high_since: int | None = None  # the step from which every loss has been too high
        self.is_broken = False  # as the latest record shows, which is an evaluation
        self.evidence = ""  # of the latest figure that was too high
        self._is_good: dict[int, bool] = {}  # by the step that made the weights
        for record in records:
            self.observe(record)

    @property
    def is_sound(self) -> bool:
        return self.high_since is None and not self.is_broken

    def observe(self, record: Record) -> None:
        if "loss" in record:
            self._observe_step(record)
        elif "val_loss" in record:
            self._observe_evaluation(record)

    def _observe_step(self, record: Record) -> None:
        step, loss, margin = record["step"], _number(record["loss"]), _number(record.get("margin"))
        if not math.isfinite(self._first):
            self._first = loss
        base = max(self._guessing, self._first)  # A NaN in second place is passed over.
        figure = max(loss, abs(margin) / _MARGIN_PER_LOSS)
        is_high = not (math.isfinite(figure) and figure <= _TOO_HIGH * base)
        if is_high:
            self.evidence = _rise("the loss", self._first, loss)
            if figure > loss:
                self.evidence = f"the margin between the replies reached {margin:.3g}"
        self.high_since = (self.high_since or step) if is_high else None
        self._latest, self._lowest, self.is_broken = loss, min(self._lowest, loss), False
        setback = max(_NOISE, _SETBACK * (self._first - self._lowest))
        is_near_best = loss <= self._lowest + setback or math.isinf(self._guessing)
        has_gradient = math.isfinite(_number(record.get("grad_norm", 0)))
        # A step's loss is that of the weights before its update.
        self._is_good[step - 1] = (
            has_gradient and is_near_best and not is_high and figure <= _UNTRAINED * base
        )

    def _observe_evaluation(self, record: Record) -> None:
        # The perplexity gives the plain cross-entropy, whatever the objective's own loss is.
        is_preference, loss = "val_margin" in record, _number(record["val_loss"])
        if is_preference and math.isfinite(loss) and math.isfinite(self._guessing):
            perplexity = _number(record.get("val_perplexity", 1))
            loss = max(loss, math.log(perplexity)) if math.isfinite(perplexity) else math.inf
        if not record["step"]:
            self._first_held_out = loss
            return
        # A model that knows its text by heart can be this bad on any other.
        is_memorised = self._latest < self._first / 2 and not is_preference
        base = max(self._guessing, self._first, self._first_held_out)
        factor = _TOO_HIGH if self.high_since else _TOO_HIGH_HELD_OUT
        self.is_broken = not (math.isfinite(loss) and (is_memorised or loss <= factor * base))
        if self.is_broken:
            self._is_good[record["step"]] = False
            if is_preference:  # Its steps' losses can look well all the while.
                self._is_good |= {s: False for s in self._is_good if s > self._evaluated_step}
            if not self.high_since:
                what = "the held-out cross-entropy" if is_preference else "the held-out loss"
                self.evidence = _rise(what, self._first_held_out, loss)
            return
        self._evaluated_step = record["step"]
        if loss <= _UNTRAINED * base and self._is_good.get(record["step"] - 1):
            self._is_good[record["step"]] = True

    def last_good(self, saved_steps: Iterable[int]) -> int | None:
        """Returns the newest whose next loss was good, or else the newest whose last one was."""
        steps, known = sorted(saved_steps, reverse=True), self._is_good

        def is_confirmed(step: int) -> bool:
            return known.get(min((s for s in known if s >= step), default=-1), False)

        def is_likely(step: int) -> bool:
            return known.get(max((s for s in known if s <= step), default=-1), False)

        return next(filter(is_confirmed, steps), None) or next(filter(is_likely, steps), None)


def _rise(what: str, first: float, last: float) -> str:
    if not math.isfinite(last):
        return f"{what} was no longer finite"
    if not math.isfinite(first):
        return f"{what} reached {last:.3g}"
    return f"{what} went from {first:.3g} to {last:.3g}"


def _number(value: object) -> float:
    """A saved value that was not finite is null."""
    return value if isinstance(value, int | float) else math.nan
