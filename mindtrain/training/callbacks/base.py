"""What a callback can do. This imports no torch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindtrain.training.metrics import LazyRecord
    from mindtrain.training.trainer import Trainer


class Callback:
    """Its hooks run on every rank, with the same records. `trainer.rank` tells which it is on.

    Keys that a hook adds to a record are logged with it.
    """

    # Filling a step's record waits for the device. A callback that sets this gets a LazyRecord,
    # and must then read it on all ranks or on none.
    takes_lazy_records = False

    def on_start(self, trainer: Trainer) -> None:
        """Runs before the first step, and after `load_state_dict` on a resume."""

    def on_step(self, trainer: Trainer, record: Any) -> None:
        """Runs after every step. The record is a dict with the keys of metrics.jsonl."""

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        """Runs after each evaluation. The record has `step`, `val_loss` and the other scores."""

    def on_save(self, trainer: Trainer, path: Path) -> None:
        """Runs once a checkpoint is complete on disk."""

    def on_end(self, trainer: Trainer) -> None:
        """Runs after the last checkpoint, unless the run has failed."""

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint is to keep: tensors and JSON values, from the first rank."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class CallbackList:
    """Calls its callbacks in order, the user's first. `on_end` goes in reverse."""

    def __init__(self, callbacks: Iterable[Callback]) -> None:
        self._callbacks = list(callbacks)
        self._step_listeners = self.listening_to("on_step")

    def listening_to(self, hook: str) -> list[Callback]:
        unused = getattr(Callback, hook)
        return [
            c for c in self._callbacks if getattr(getattr(c, hook), "__func__", 0) is not unused
        ]

    def by_name(self) -> dict[str, Callback]:
        """A checkpoint keeps each one's state under its class's name, and a number if need be."""
        seen, named = Counter[str](), {}
        for callback in self._callbacks:
            name = f"callback-{type(callback).__name__}"
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = callback
        return named

    def on_start(self, trainer: Trainer) -> None:
        for callback in self._callbacks:
            callback.on_start(trainer)

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        for callback in self._step_listeners:
            callback.on_step(trainer, record if callback.takes_lazy_records else record.data)

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_evaluate(trainer, record)

    def on_save(self, trainer: Trainer, path: Path) -> None:
        for callback in self._callbacks:
            callback.on_save(trainer, path)

    def on_end(self, trainer: Trainer) -> None:
        for callback in reversed(self._callbacks):
            callback.on_end(trainer)


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
