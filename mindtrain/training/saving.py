"""When checkpoints are written and removed. Every call is collective."""

import itertools
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from torch import Tensor

from mindtrain.backends.memory import free_host_memory
from mindtrain.checkpoint.manifest import Manifest, Position
from mindtrain.checkpoint.writing import remove_old_checkpoints, save_checkpoint
from mindtrain.console import say
from mindtrain.model.weights import count_parameters
from mindtrain.training.run import Run

_BYTES_PER_PARAMETER = 12
_NEGLIGIBLE_BYTES = 32 * 2**20


class Saver:
    def __init__(self, run: Run, folder: Path) -> None:
        self._run, self._folder, self._is_writer = run, folder, run.backend.world.rank == 0
        self._thread = ThreadPoolExecutor(1, "mindtrain-save")
        self._pending: Future[None] | None = None
        self._has_surplus = True

    def save(self, position: Position, wait: bool) -> None:
        self.finish()
        self._has_surplus = True
        state = itertools.chain(
            self._run.backend.export_state(), self._run.objective.state().items()
        )
        if not self._is_writer:
            deque(state, maxlen=0)
        elif wait or not self._has_room_for_a_copy():
            self._write(position, state)
        else:
            copy = [(key, tensor.clone()) for key, tensor in state]
            self._pending = self._thread.submit(self._write, position, copy)

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        if self._pending and self._pending.done():
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def remove_surplus(self, wait: bool) -> None:
        """Only once the newest checkpoint's weights have given a finite gradient or loss."""
        if wait:
            self.finish()
        if self._is_writer and self._has_surplus and not self._pending:
            try:
                remove_old_checkpoints(self._folder, self._run.config.checkpoint.keep_last)
            except OSError as error:
                say(f"Could not remove an old checkpoint: {error}.")
            self._has_surplus = False

    def close(self) -> None:
        self._thread.shutdown()
        self.finish()

    def _has_room_for_a_copy(self) -> bool:
        config, backend = self._run.config, self._run.backend
        if config.checkpoint.background is not None:
            return config.checkpoint.background
        size = _BYTES_PER_PARAMETER * count_parameters(config.model)
        footprint = backend.footprint(self._run.blueprint)
        if footprint.sharded and backend.world.size > 1:
            return False  # no rank is to hold the whole of a sharded state
        if backend.world.device.type != "cuda" or footprint.host:  # it would add to the peak
            return size <= _NEGLIGIBLE_BYTES
        return 2 * size < free_host_memory()

    def _write(self, position: Position, state: Iterable[tuple[str, Tensor]]) -> None:
        run, config = self._run, self._run.config
        hashes = run.tokenizer.sha256, run.data.train.fingerprint
        manifest = Manifest(position, config.saved_settings(), *hashes, run.backend.world.size)
        path = save_checkpoint(self._folder, manifest, config.to_yaml(), run.tokenizer, state)
        say(f"saved {path}")
