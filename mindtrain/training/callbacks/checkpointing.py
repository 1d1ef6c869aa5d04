"""When checkpoints are written and removed."""

from __future__ import annotations

import math
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mindtrain.backends.memory import free_host_memory
from mindtrain.checkpoint.config import CheckpointConfig
from mindtrain.checkpoint.folders import step_folder
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.checkpoint.writing import copy_state, remove_old_checkpoints, save_checkpoint
from mindtrain.console import say
from mindtrain.training.callbacks.base import Callback, is_due
from mindtrain.training.metrics import LazyRecord

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

_BYTES_PER_PARAMETER = 12
_NEGLIGIBLE_BYTES = 32 * 2**20


class Checkpointer(Callback):
    """It removes old checkpoints only once the newest has given a finite gradient or loss."""

    takes_lazy_records = True

    def __init__(self, config: CheckpointConfig) -> None:
        self._config = config
        self._pending: Future[None] | None = None
        self._may_have_old_checkpoints = True

    def on_start(self, trainer: Trainer) -> None:
        self._other_states(trainer)  # state that cannot be saved fails now, and not hours later
        self._saved_step = trainer.step
        trainer.resources.callback(self._finish_pending)
        self._thread = trainer.resources.enter_context(ThreadPoolExecutor(1, "mindtrain-save"))

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        if self._pending and self._pending.done():
            self._finish_pending()  # this raises if the save has failed
        is_last = trainer.is_last_step
        should_save = is_last or is_due(trainer.step, self._config.every)
        if not (should_save or record.is_read):
            return
        with trainer.meter.pause_timer():
            is_finite = not trainer.meter.skipped_in_a_row
            if is_finite:
                self._remove_old(trainer, wait=should_save)
            if is_last or (should_save and is_finite):
                self._save(trainer, wait=is_last)

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        is_finite = math.isfinite(record["val_perplexity"]) and not trainer.meter.skipped_in_a_row
        if is_finite and trainer.step == trainer.run.stop_at_step > trainer.run.start.step:
            self._remove_old(trainer, wait=True)

    def on_end(self, trainer: Trainer) -> None:
        if self._saved_step != trainer.step:  # a callback has stopped the run after our on_step
            self._save(trainer, wait=True)
        self._finish_pending()

    def _save(self, trainer: Trainer, wait: bool) -> None:
        self._finish_pending()
        self._saved_step, self._may_have_old_checkpoints = trainer.step, True
        run, has_listeners = trainer.run, bool(trainer.callbacks.listening_to("on_save"))
        position = replace(trainer.position, skipped_steps=int(trainer.meter.skipped_steps))
        manifest = Manifest(
            position=position,
            settings=run.settings,
            tokenizer_sha256=run.tokenizer.sha256,
            data_fingerprint=run.data.train.fingerprint,
            devices=run.world.size,
            components=run.components,
            init_args=run.init_args,
        )
        other_states = self._other_states(trainer)
        state = ((key, piece.values) for key, piece in run.backend.export_state())

        def write(tensors: Any) -> None:
            files = manifest, run.config_yaml, run.tokenizer, run.plan.model.parameters
            say(f"saved {save_checkpoint(run.out_dir, *files, tensors, other_states)}")

        if trainer.rank > 0:
            deque(state, maxlen=0)  # gathering the shards needs every rank
        elif wait or has_listeners or not self._has_room_for_a_copy(trainer):
            write(state)
        else:
            self._pending = self._thread.submit(write, [(key, t.clone()) for key, t in state])
        if has_listeners:
            run.world.barrier()
            trainer.callbacks.on_save(trainer, step_folder(run.out_dir, trainer.step))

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

    def _remove_old(self, trainer: Trainer, wait: bool) -> None:
        if wait:
            self._finish_pending()
        if trainer.rank == 0 and self._may_have_old_checkpoints and not self._pending:
            try:
                remove_old_checkpoints(trainer.out_dir, self._config.keep_last)
            except OSError as error:
                say(f"Could not remove an old checkpoint: {error}.")
            self._may_have_old_checkpoints = False

    def _has_room_for_a_copy(self, trainer: Trainer) -> bool:
        if self._config.background is not None:
            return self._config.background
        plan = trainer.run.plan
        size = _BYTES_PER_PARAMETER * plan.model.count_parameters()
        if plan.footprint.sharded and plan.world.size > 1:
            return False  # no rank is to hold the whole of a sharded state
        if plan.world.device.type != "cuda" or plan.footprint.host:  # it would add to the peak
            return size <= _NEGLIGIBLE_BYTES
        return 2 * size < free_host_memory()
