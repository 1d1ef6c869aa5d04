"""Saving a checkpoint, from all ranks at once, so that it either exists whole or does not exist."""

import dataclasses
import hashlib
import json
import os
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Protocol, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from mindtrain.checkpoint import kept
from mindtrain.checkpoint.base import FrozenBase
from mindtrain.checkpoint.folders import CONFIG, Ranks, step_folder
from mindtrain.checkpoint.manifest import FILE_NAME, DamagedCheckpointError, Manifest, tensor_file
from mindtrain.checkpoint.tensors import Chunk, State, StoredTensors, encode, weight_key
from mindtrain.errors import CheckpointError
from mindtrain.paths import file_hash, fsync
from mindtrain.tokenizer.base import Tokenizer

T = TypeVar("T")


class Channel(Ranks, Protocol):
    def send_to_first(self, value: Any) -> None: ...

    def receive(self, rank: int) -> Any: ...


def copy_state(owner: str, state: Mapping[str, Any]) -> dict[str, Any]:
    """Copies the `state_dict` of an objective or a callback, and checks that it can be saved."""
    copied = {}
    for key, value in state.items():
        try:
            if not isinstance(key, str):
                raise TypeError("the key is no string")
            if isinstance(value, Tensor):
                copied[key] = value.detach().cpu().contiguous().clone()
            else:
                copied[key] = json.loads(json.dumps(value))
        except (TypeError, ValueError) as error:
            raise CheckpointError(
                f"Cannot save {key!r} of {owner}: {error}. Return only tensors and JSON values, "
                "with each tensor under a key of its own, and not inside a list or a dict."
            ) from None
    return copied


class CheckpointWriter:
    """Each rank writes its own pieces, and the first commits them. All calls are collective.

    The ranks talk only through `channel`, so a save may run in any thread.
    """

    def __init__(
        self,
        run: Path,
        channel: Channel,
        tokenizer: Tokenizer,
        parameters: Mapping[str, torch.Size],
        base: FrozenBase | None = None,
    ) -> None:
        self._base = base or FrozenBase()
        self._run, self._channel, self._parameters = run, channel, parameters
        self._tokenizer = tokenizer
        with self._new_folder(run / ".probe", run) as probe:
            seen = channel.gather(probe.is_dir())
        # These do not see the first rank's run folder, and send it their files.
        self.remote_ranks = [rank for rank, is_seen in enumerate(seen) if not is_seen]

    def save(
        self,
        manifest: Manifest,
        config_yaml: str,
        state: State,
        other_states: Mapping[str, Mapping[str, Any]],
        name: str | None = None,
        score: dict[str, Any] | None = None,
    ) -> Path:
        """With a `name`, it is one of the kept checkpoints, and replaces the one of that name."""
        numbered = step_folder(self._run, manifest.position.step)
        final = self._run / name if name else numbered
        with self._new_folder(numbered.with_name(f".{numbered.name}"), final) as folder:
            is_first = self._channel.rank == 0
            linked = self._together(final, lambda: self._base.link(folder) if is_first else {})[0]
            own = self._base.set_apart(state, is_linked=bool(linked))
            written = self._together(final, lambda: self._write_share(folder, own))
            hashes = linked | {name: digest for share in written for name, digest in share.items()}

            def commit() -> None:
                is_fp32 = self._check(folder, hashes).is_fp32
                complete = dataclasses.replace(manifest, files=hashes)
                (folder / CONFIG).write_text(config_yaml, encoding="utf-8")
                self._write_rest(folder, complete, other_states, is_fp32)
                if name:
                    return kept.put(folder, final, score)
                folder.rename(final)
                fsync(final.parent)

            self._together(final, commit if is_first else lambda: None)
        self._base.remember(final, hashes)
        return final

    @contextmanager
    def _new_folder(self, prefix: Path, final: Path) -> Iterator[Path]:
        """Its name has never been used, so no earlier attempt can have written to it, or still."""
        is_first = self._channel.rank == 0
        own = prefix.with_name(f"{prefix.name}.{uuid.uuid4().hex[:12]}.partial")
        try:
            self._together(final, lambda: own.mkdir(parents=True) if is_first else None)
            yield self._channel.gather(own)[0]
        finally:
            if is_first:
                shutil.rmtree(own, ignore_errors=True)

    def _together(self, final: Path, work: Callable[[], T]) -> list[T]:
        """Returns every rank's result. If one fails, all raise its cause."""
        result, cause, own_error = None, "", None
        try:
            result = work()
        except Exception as error:
            own_error, cause = error, getattr(error, "strerror", None) or str(error) or repr(error)
        outcomes: list[tuple[Any, str]] = self._channel.gather((result, cause))
        for rank, (_, cause) in enumerate(outcomes):
            if cause:
                where = f" on rank {rank}" if self._channel.size > 1 else ""
                failure = CheckpointError(
                    f"Could not save {final}{where}: {cause}. Earlier checkpoints, if any, are "
                    "intact: put that right, then run again with --resume."
                )
                failure.on_every_rank = True
                raise failure from own_error
        return [result for result, _ in outcomes]

    def _write_share(self, folder: Path, state: State) -> dict[str, str]:
        channel = self._channel
        chunks = encode(state, channel.rank if channel.size > 1 else None)
        if channel.rank in self.remote_ranks:
            try:
                for name, data in chunks:
                    channel.send_to_first((name, bytes(data)))
            finally:
                channel.send_to_first(None)
            return {}
        senders = self.remote_ranks if channel.rank == 0 else []
        with ThreadPoolExecutor(len(senders) or 1) as threads:
            streams = (iter(partial(channel.receive, rank), None) for rank in senders)
            received = threads.map(partial(_write_files, folder), streams)
            hashes = _write_files(folder, chunks)
            return hashes | {name: digest for share in received for name, digest in share.items()}

    def _check(self, folder: Path, hashes: Mapping[str, str]) -> StoredTensors:
        """Opens the headers as a resume will, which checks that the pieces cover each tensor."""
        try:
            stored = StoredTensors(folder / name for name in hashes)
        except DamagedCheckpointError as error:
            raise ValueError(error.args[1]) from error
        for name, shape in self._parameters.items():
            if weight_key(name) not in stored or stored.shape(weight_key(name)) != shape:
                raise ValueError(f"no rank has written {name} of shape {list(shape)}")
        return stored

    def _write_rest(
        self,
        folder: Path,
        manifest: Manifest,
        other_states: Mapping[str, Mapping[str, Any]],
        is_fp32: bool,
    ) -> None:
        """Adds the small files, and then the manifest."""
        for owner, values in other_states.items():
            if tensors := {k: v for k, v in values.items() if isinstance(v, Tensor)}:
                (folder / tensor_file(owner)).write_bytes(safetensors.torch.save(tensors))
            if rest := {k: v for k, v in values.items() if k not in tensors}:
                (folder / f"{owner}.json").write_text(json.dumps(rest), encoding="utf-8")
        self._tokenizer.save(folder)
        small = [path for path in folder.iterdir() if path.name not in manifest.files]
        hashes = manifest.files | {path.name: file_hash(path) for path in small}
        dataclasses.replace(manifest, files=dict(sorted(hashes.items()))).write(folder, is_fp32)
        for path in (*small, folder / FILE_NAME, folder):
            fsync(path)


def _write_files(folder: Path, chunks: Iterator[Chunk]) -> dict[str, str]:
    """Writes and syncs the files, and returns their hashes."""
    files: dict[str, tuple[BinaryIO, Any]] = {}
    with ExitStack() as stack:
        stack.callback(deque, chunks, maxlen=0)  # even after a failure, other ranks wait on it
        for name, data in chunks:
            if name not in files:
                files[name] = stack.enter_context((folder / name).open("xb")), hashlib.sha256()
            files[name][0].write(data)
            files[name][1].update(data)
        for file, _ in files.values():
            file.flush()
            os.fsync(file.fileno())
    return {name: digest.hexdigest() for name, (_, digest) in files.items()}
