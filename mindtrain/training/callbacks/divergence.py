"""Ends a run whose loss has blown up, and leaves its last good checkpoint as its newest."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.backends.launcher import Launch
from mindtrain.checkpoint import kept
from mindtrain.checkpoint.folders import BEST, is_checkpoint, saved_steps, step_folder
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.console import say
from mindtrain.errors import MindtrainError
from mindtrain.tracking.health import Health
from mindtrain.tracking.metrics_file import read_metrics
from mindtrain.training.callbacks.base import Callback
from mindtrain.training.metrics import LazyRecord
from mindtrain.training.run import Run

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

_PATIENCE = 20  # steps; a spike may pass


class DivergenceGuard(Callback):
    """It looks at a step's record only if that was read anyway."""

    takes_lazy_records = True

    def __init__(self, usual_lr: float) -> None:
        self._usual_lr, self._only_skips = usual_lr, False

    def on_start(self, trainer: Trainer) -> None:
        run = trainer.run
        has_scale = not (run.reinforcement or "objective" in run.components)
        size = run.plan.model.vocab_size if has_scale else None
        trainer.health = run.world.on_first_rank(lambda: Health(size, read_metrics(run.out_dir)))

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        if not record.is_read:
            return
        health = trainer.health
        health.observe(record.data)
        # An fp16 loss scale may have to halve many times before it fits.
        limit = 20 if trainer.run.backend.config.precision == "fp16" else 5
        if (count := int(trainer.meter.skipped_in_a_row)) >= limit:
            self._only_skips, trainer.stop_reason = True, "without a finite gradient"
            trainer.divergence = f"the gradient was not finite in the last {count} steps"
        elif health.high_since and trainer.step - health.high_since >= _PATIENCE:
            trainer.divergence = trainer.health.evidence
        if trainer.divergence:
            trainer.should_stop = trainer.is_last_step = True

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        trainer.health.observe(record)
        # A user's loss may be at fault, and the weights, which it has not changed, be sound.
        is_unclear = "objective" in trainer.run.components and trainer.meter.skipped_in_a_row
        # With preferences, only an evaluation shows it, so it does not wait for the last.
        is_final = trainer.step == trainer.run.stop_at_step or (
            "val_margin" in record and "objective" not in trainer.run.components
        )
        if trainer.health.is_broken and is_final and not (trainer.divergence or is_unclear):
            trainer.divergence, trainer.should_stop = trainer.health.evidence, True

    def on_end(self, trainer: Trainer) -> None:
        if not trainer.divergence:
            if trainer.meter.skipped_in_a_row:
                say("Warning: the last gradient was not finite, so the run may have diverged.")
            return
        run = trainer.run
        advice = run.world.on_first_rank(
            lambda: self._advice(run, self._fall_back(run, trainer.health))
        )
        trainer.divergence = (
            f"The run has diverged by step {trainer.step}: {trainer.divergence}.\n{advice}"
        )
        if self._only_skips:
            error = MindtrainError(trainer.divergence)
            error.on_every_rank = True
            raise error

    def _fall_back(self, run: Run, health: Health) -> Path | None:
        """Returns the last good checkpoint. Later ones are set aside, so the folder means it."""
        folders = {step: step_folder(run.out_dir, step) for step in saved_steps(run.out_dir)}
        if run.resumed and is_checkpoint(run.resumed.folder):
            folders.setdefault(run.start.step, run.resumed.folder)
        good = health.last_good(folders) or 0
        for step in saved_steps(run.out_dir):
            if step > good:
                say(f"step {step} may have diverged: kept as {kept.set_aside(folders[step])}")
        return folders.get(good)

    def _advice(self, run: Run, good: Path | None) -> str:
        optim, folder = run.plan.optimizer.config, shlex.quote(str(run.out_dir))
        if not good and is_checkpoint(run.out_dir / BEST):
            good = run.out_dir / BEST
        lr = float(f"{min(optim.lr / 3, self._usual_lr):.2g}")
        flags = f"--lr {lr:g}" + (f" --min-lr {lr / 10:g}" if (optim.min_lr or 0) > lr else "")
        if run.backend.config.precision == "fp16":
            flags += " --precision bf16"
        if not good:
            found, cure = "No good checkpoint was saved before that.", "start again"
            flags = f"--resume --out-dir {folder} {flags}"
        else:
            found, cure = f"The last good checkpoint is {good}.", "go on from it"
            words = ["--resume", str(good), *_flags_since(good, run)]
            if run.out_dir.resolve() not in good.resolve().parents:
                words += ["--out-dir", f"{run.out_dir}-again"]
            flags = f"{shlex.join(words)} {flags}"
        if run.components:
            return f"{found} To {cure} with a lower rate, run it again with {flags}"
        return f"{found} To {cure} with a lower rate: {Launch.detect().program} fit {flags}"


def _flags_since(checkpoint: Path, run: Run) -> Iterator[str]:
    """A resume may have changed the recipe since that checkpoint, which has the earlier one."""
    before, now = Manifest.read(checkpoint).settings, run.settings
    names = [("optim", name) for name in now["optim"] if name not in ("lr", "min_lr")]
    for section, name in (*names, *(("train", n) for n in ("steps", "epochs", "global_batch"))):
        if (value := now[section][name]) not in (None, before[section].get(name, value)):
            yield from (f"--{section}.{name}", str(value))
    if before["data"]["paths"] != now["data"]["paths"]:
        yield from ("--new-data", *now["data"]["paths"])
