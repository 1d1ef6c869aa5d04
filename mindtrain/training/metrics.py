"""From a step's results, which are still on the device, to its record of plain numbers."""

import time
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.devices import card_name
from mindtrain.backends.memory import peak_memory
from mindtrain.backends.world import World
from mindtrain.checkpoint.manifest import Position
from mindtrain.objectives.loss import Loss
from mindtrain.planning.cards import recognise_card
from mindtrain.tracking.metrics_file import Record
from mindtrain.training.run import Run


@dataclass(frozen=True)
class StepResult:
    counts: dict[str, int]  # of all ranks
    sums: dict[str, Tensor]  # of this rank
    lr: float
    grad_norm: Tensor
    applied: Tensor  # false if the update was skipped

    @classmethod
    def of_updates(cls, results: list["StepResult"]) -> "StepResult":
        """For a step that has made several. Its norm is their largest."""
        if len(results) == 1:
            return results[0]
        first = results[0]
        counts = {name: sum(result.counts[name] for result in results) for name in first.counts}
        sums = {name: torch.stack([r.sums[name] for r in results]).sum(0) for name in first.sums}
        norm = torch.stack([result.grad_norm for result in results]).max()
        return cls(counts, sums, first.lr, norm, torch.stack([r.applied for r in results]).all())

    def metrics(self, loss: Loss, world: World) -> Record:
        """This is collective, and waits for the device."""
        sums = {name: world.data_sum(value.cpu()) for name, value in self.sums.items()}
        return loss.metrics(sums, self.counts) | {"grad_norm": self.grad_norm.item(), "lr": self.lr}


class LazyRecord(UserDict[str, Any]):
    """A record that is read from the device when it is first used, which all ranks must do."""

    def __init__(self, read: Callable[[], Record]) -> None:
        self._read = read

    @cached_property
    def data(self) -> Record:  # type: ignore[override]
        return self._read()

    @property
    def is_read(self) -> bool:
        return "data" in vars(self)


class Meter:
    """Makes each step's record. It times the steps, and counts skipped ones on the device."""

    def __init__(self, run: Run) -> None:
        self._run, self._world = run, run.world
        self.time_left = ""  # as of the latest record
        self.skipped_steps = torch.tensor(run.start.skipped_steps, device=run.world.device)
        self.skipped_in_a_row = torch.tensor(0, device=run.world.device)
        self.restart_timer(run.start)

    def count_update(self, applied: Tensor) -> None:
        skipped = ~applied.to(self._world.device)
        self.skipped_steps += skipped
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * skipped

    def record(self, position: Position, result: StepResult) -> LazyRecord:
        def read() -> Record:
            metrics = result.metrics(self._run.loss, self._world)
            before, seconds = self._timed_from, time.perf_counter() - self._started
            return {
                "step": position.step,
                **metrics,
                "tokens": position.tokens,
                "tokens_per_s": (position.tokens - before.tokens) / seconds,
                **self._utilisation((position.cursor - before.cursor) / seconds),
                "skipped_steps": int(self.skipped_steps),
                **self.peak_memory(),
            }

        return LazyRecord(read)

    def restart_timer(self, position: Position) -> None:
        self._timed_from, self._started = position, time.perf_counter()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """For work that is not to count against tokens per second."""
        began, started = time.perf_counter(), self._started  # A pause within this one counts once.
        yield
        self._started = started + time.perf_counter() - began

    def seconds_left(self, step: int) -> float:
        per_step = (time.perf_counter() - self._started) / max(step - self._timed_from.step, 1)
        return (self._run.stop_at_step - step) * per_step

    def peak_memory(self) -> dict[str, int]:
        """The largest of any rank."""
        peaks = self._world.gather(peak_memory(self._world.device))
        return {key: max(peak[key] for peak in peaks) for key in peaks[0]}

    def _utilisation(self, rows_per_second: float) -> dict[str, float]:
        """The share of the cards' peak rate, where that and the model's arithmetic are known."""
        plan, card = self._run.plan, recognise_card(card_name(self._world.device))
        precision, per_token = plan.settings.precision, plan.model.flops_per_token(plan.length)
        if plan.samples or not (card and per_token) or (precision == "fp32" and plan.settings.tf32):
            return {}
        flops = rows_per_second * plan.length * per_token
        return {"mfu": flops / (card.flops(precision) * self._world.size)}
