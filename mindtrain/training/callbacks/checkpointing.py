"""When checkpoints are written and removed."""

from __future__ import annotations

import math
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mindtrain.backends.channel import SideChannel
from mindtrain.backends.memory import free_host_memory
from mindtrain.checkpoint import kept
from mindtrain.checkpoint.base import FrozenBase
from mindtrain.checkpoint.config import CheckpointConfig
from mindtrain.checkpoint.folders import saved_steps, step_folder
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.checkpoint.retention import remove_old_checkpoints
from mindtrain.checkpoint.snapshot import Snapshot
from mindtrain.checkpoint.tensors import State
from mindtrain.checkpoint.writing import CheckpointWriter, copy_state
from mindtrain.console import format_bytes, say
from mindtrain.errors import CheckpointError
from mindtrain.kernels.choice import REFERENCES
from mindtrain.model.layout import Piece
from mindtrain.planning.saving import no_room
from mindtrain.training.callbacks.base import Callback, is_due
from mindtrain.training.metrics import LazyRecord

if TYPE_CHECKING:
    from mindtrain.training.run import Run
    from mindtrain.training.trainer import Trainer


def _frozen_base(run: Run) -> FrozenBase:
    base = FrozenBase([*run.plan.model.frozen_base, *run.reference_weights])
    if run.resumed:
        before = run.resumed.manifest
        # Otherwise this run has rounded the base, or holds it in more bits.
        if before.settings["optim"].get("param_dtype") == run.settings["optim"]["param_dtype"]:
            base.remember(run.resumed.folder, before.files)
    return base


def _manifest(trainer: Trainer) -> Manifest:
    run = trainer.run
    return Manifest(
        position=replace(trainer.position, skipped_steps=int(trainer.meter.skipped_steps)),
        settings=run.settings,
        tokenizer_sha256=run.tokenizer.sha256,
        data_fingerprint=run.data.train.fingerprint,
        devices=run.world.size,
        components=run.components,
        init_args=run.init_args,
        total_steps=run.total_steps,
    )


class Checkpointer(Callback):
    """It removes old checkpoints only once the newest has given a sound gradient and loss."""

    takes_lazy_records = True

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._pending: Future[None] | None = None  # all ranks set and clear it in the same step
        self._may_have_old_checkpoints, self._is_cancelled = True, False
        self._written_step: int | None = None

    def on_start(self, trainer: Trainer) -> None:
        run = trainer.run
        self._other_states(trainer)  # state that cannot be saved fails now, and not hours later
        base = _frozen_base(run)
        self._copy, self._snapshot = run.plan.state_copy, Snapshot(base.keys)
        trainer.resources.callback(self._snapshot.release)
        trainer.resources.callback(self._finish_pending)
        self._thread = trainer.resources.enter_context(ThreadPoolExecutor(1, "mindtrain-save"))
        trainer.resources.push(self._cancel_if_interrupted)
        shapes = {name: info.shape for name, info in run.plan.model.parameters.items()}
        with trainer.meter.pause_timer():
            self._writer = CheckpointWriter(
                run.out_dir, SideChannel(run.world), run.tokenizer, shapes, base
            )
            if self._copy.from_start:  # so that no save waits for pages, or changes the peak
                self._take_copy(trainer)
        if remote := self._writer.remote_ranks:
            say(
                f"{len(remote)} rank(s), first rank {remote[0]}, cannot see {run.out_dir}, so they "
                "save through rank 0, which is slower. To resume, copy that folder to their nodes. "
                "An --out-dir on shared storage avoids both."
            )
        self._saved_step, self._saved_at = trainer.step, time.monotonic()

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        if trainer.divergence:
            return
        is_last = trainer.is_last_step
        by_time = self._poll(trainer)
        by_steps = is_last or is_due(trainer.step, self._config.every)
        should_save = by_steps or by_time
        if not (should_save or record.is_read):
            return
        with trainer.meter.pause_timer():
            if is_healthy := trainer.is_healthy:
                self._remove_old(trainer, wait=should_save, may_diverge=True)
            if is_last or (should_save and is_healthy):
                is_temporary = self._config.has_auto_interval and not by_steps
                self._save(trainer, is_last, is_temporary)

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        if trainer.is_healthy and trainer.step == trainer.run.stop_at_step > trainer.run.start.step:
            self._remove_old(trainer, wait=True)

    def on_end(self, trainer: Trainer) -> None:
        if self._saved_step != trainer.step and not trainer.divergence:
            # A callback has stopped the run after our on_step.
            self._save(trainer, is_last=True)
        self._finish_pending()
        self._finish_removing()

    def _poll(self, trainer: Trainer) -> bool:
        """On all ranks alike, raises if a save has failed, and says if one is due by time."""
        interval = self._config.interval_seconds or math.inf
        votes = trainer.run.world.sum_counts(
            {
                "writing": bool(self._pending and not self._pending.done()),
                "due": time.monotonic() - self._saved_at >= interval,
            }
        )
        if votes["writing"]:
            return False
        self._finish_pending()
        return votes["due"] > 0

    def keep(self, trainer: Trainer, name: str, score: dict[str, Any] | None = None) -> bool:
        """Saves this step under a name of its own. The run goes on if that cannot be done."""
        run = trainer.run
        source, target = step_folder(run.out_dir, trainer.step), run.out_dir / name

        if not trainer.health.is_sound:
            return False

        def link() -> None:
            try:
                kept.link(source, run.out_dir, target, score)
            except OSError as error:
                if source.exists():  # Otherwise its save has failed, which the run reports.
                    say(f"Could not keep {target}: {error}.")

        if self._written_step == trainer.step:
            if trainer.rank == 0:
                self._thread.submit(link)
            return True
        with trainer.meter.pause_timer():
            self._finish_pending()
            self._finish_removing()
            if trainer.meter.skipped_in_a_row or not self._has_room_for(run, name):
                return False
            contents = run.config_yaml, run.export_state, self._other_states(trainer)
            try:
                self._writer.save(_manifest(trainer), *contents, name, score)
            except CheckpointError as error:
                say(f"{str(error).partition(' Earlier')[0]} The run goes on without it.")
                return False
        return True

    def _has_room_for(self, run: Run, name: str) -> bool:
        """The disk must still have room for the checkpoints that a resume needs."""
        plan = run.plan
        size = plan.model.count_bytes() + plan.optimizer.state_bytes(plan.model, REFERENCES)[0]
        free = run.world.on_first_rank(lambda: shutil.disk_usage(run.out_dir).free)
        if free < (needed := (self._config.keep_last + 2) * size):
            say(
                f"Not keeping {run.out_dir / name}: the disk has {format_bytes(free)} free, and "
                f"the run's checkpoints could take {format_bytes(needed)} with it."
            )
        return free >= needed

    def _save(self, trainer: Trainer, is_last: bool, is_temporary: bool = False) -> None:
        self._finish_pending()
        self._saved_step = self._written_step = trainer.step
        self._may_have_old_checkpoints = True
        run = trainer.run
        manifest = replace(_manifest(trainer), is_temporary=is_temporary)
        config_yaml, other_states = run.config_yaml, self._other_states(trainer)

        def write(state: State) -> None:
            say(f"saved {self._writer.save(manifest, config_yaml, state, other_states)}")

        if not is_last and self._take_copy(trainer):
            self._pending = self._thread.submit(write, self._copied_state)
        else:
            self._finish_removing()
            write(run.export_state)
            trainer.callbacks.on_save(trainer, step_folder(run.out_dir, trainer.step))
        self._saved_at = time.monotonic()

    def _copied_state(self) -> Iterator[tuple[str, Piece]]:
        for piece in self._snapshot.pieces:
            if self._is_cancelled:
                raise InterruptedError("interrupted")
            yield piece

    def _cancel_if_interrupted(self, kind: Any, error: Any, traceback: Any) -> None:
        """A second Ctrl-C quits at once. After any other error, the save is worth waiting for."""
        if isinstance(error, KeyboardInterrupt):
            self._is_cancelled, self._pending = True, None

    def _take_copy(self, trainer: Trainer) -> bool:
        """Returns whether all ranks have one. If not, it says why, once."""
        world, size = trainer.run.world, self._copy.size
        if size:
            # Memory that was free at the start may have been taken since.
            must_check = not (self._snapshot.pieces or self._config.background)
            is_short = must_check and size * world.node_size > free_host_memory()
            state = trainer.run.export_state
            if not (world.any(is_short) or world.any(not self._snapshot.take(state()))):
                return True
            self._snapshot.release()
        if reason := no_room(size) if size else self._copy.why_not:
            say(f"Training waits for each save: {reason}.")
        self._copy = replace(self._copy, size=0, why_not="")
        return False

    def _other_states(self, trainer: Trainer) -> dict[str, dict[str, Any]]:
        owners: dict[str, Any] = {"objective": trainer.run.loss.objective}
        owners |= trainer.callbacks.by_name()
        states = {name: owner.state_dict() for name, owner in owners.items()}
        buffers = trainer.run.plan.model.persistent_buffers
        states["buffers"] = {name: trainer.model.get_buffer(name) for name in buffers}
        return {owner: copy_state(owner, state) for owner, state in states.items()}

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _remove_old(self, trainer: Trainer, wait: bool, may_diverge: bool = False) -> None:
        """Deleting gigabytes takes time too, so the thread does it, ahead of the next save."""

        def remove(last_good: int | None) -> None:
            try:
                remove_old_checkpoints(trainer.out_dir, self._config.keep_last, last_good)
            except OSError as error:
                say(f"Could not remove an old checkpoint: {error}.")

        if wait:
            self._finish_pending()
        if trainer.rank == 0 and self._may_have_old_checkpoints and not self._pending:
            steps = saved_steps(trainer.out_dir) if may_diverge else []
            self._thread.submit(remove, trainer.health.last_good(steps))
            self._may_have_old_checkpoints = False

    def _finish_removing(self) -> None:
        self._thread.submit(lambda: None).result()
