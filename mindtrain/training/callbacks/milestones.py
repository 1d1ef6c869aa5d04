"""The checkpoints that are kept for what they are, and stopping once none gets better."""

from __future__ import annotations

import math
import shlex
from typing import TYPE_CHECKING, Any

from mindtrain.checkpoint import kept
from mindtrain.checkpoint.config import CheckpointConfig
from mindtrain.checkpoint.folders import BEFORE_DECAY, BEST
from mindtrain.console import say
from mindtrain.tracking.metrics_file import held_out_cost, held_out_key
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.callbacks.checkpointing import Checkpointer
from mindtrain.training.metrics import LazyRecord
from mindtrain.training.run import Run

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class Milestones(Callback):
    """Keeps the checkpoint with the best held-out score, and the one that a longer run needs."""

    takes_lazy_records = True

    def __init__(self, config: CheckpointConfig, checkpointer: Checkpointer) -> None:
        self._config, self._checkpointer = config, checkpointer

    def on_start(self, trainer: Trainer) -> None:
        run = trainer.run
        self._best = run.world.on_first_rank(lambda: self._earlier_best(run))
        if run.resumed:  # It may have stopped between its step's save and this.
            self._keep_if_before_decay(trainer)

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        self._keep_if_before_decay(trainer)

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        is_better = held_out_cost(record) < held_out_cost(self._best)
        if self._config.keep_best and is_better and trainer.step:  # Step 0 is --init-from's.
            score = {key: record[key] for key in ("step", held_out_key(record))}
            score["held_out"] = trainer.run.data.val.fingerprint
            if self._checkpointer.keep(trainer, BEST, score):
                self._best = score

    def on_end(self, trainer: Trainer) -> None:
        if trainer.is_finished and self._best.get("step", trainer.step) != trainer.step:
            key = held_out_key(self._best)
            what = "loss was lowest" if key == "val_loss" else "reward was highest"
            say(
                f"The held-out {what} at step {self._best['step']}, with "
                f"{self._best[key]:.4f}. That model is {shlex.quote(str(trainer.out_dir / BEST))}"
            )

    def _earlier_best(self, run: Run) -> dict[str, Any]:
        folder = run.out_dir / BEST
        if (score := kept.read_score(folder)).get("held_out") == run.data.val.fingerprint:
            return score
        if self._config.keep_best and folder.exists():
            say(f"{folder} was best on other held-out text: kept as {kept.set_aside(folder)}.")
        return {}

    def _keep_if_before_decay(self, trainer: Trainer) -> None:
        if self._config.keep_before_decay and trainer.run.schedule.decay_follows(trainer.step):
            self._checkpointer.keep(trainer, BEFORE_DECAY)


class Patience(Callback):
    """Ends the run after so many evaluations in a row without a better held-out score."""

    def __init__(self, evaluations: int) -> None:
        self._limit = evaluations
        self._state: dict[str, Any] = {}

    def on_start(self, trainer: Trainer) -> None:
        held_out = trainer.run.data.val.fingerprint
        if self._state.get("held_out") != held_out:
            self._state = {"held_out": held_out, "lowest": math.inf, "misses": 0}
        self._stop_if_exhausted(trainer)

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        if not (trainer.step or trainer.run.reinforcement):  # A warm-up may begin by getting worse.
            return
        if (cost := held_out_cost(record)) < self._state["lowest"]:
            self._state |= {"lowest": cost, "misses": 0}
        else:
            self._state["misses"] += 1
        self._stop_if_exhausted(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def _stop_if_exhausted(self, trainer: Trainer) -> None:
        if self._state["misses"] >= self._limit and trainer.step < trainer.total_steps:
            what = "reward has not risen" if trainer.run.reinforcement else "loss has not fallen"
            say(
                f"Ending early, after step {trainer.step}: the held-out {what} in "
                f"{self._state['misses']} evaluation(s). A higher --early-stopping goes on."
            )
            trainer.should_stop = trainer.has_converged = True
