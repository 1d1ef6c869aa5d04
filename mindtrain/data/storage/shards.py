"""A token stream on disk: flat binary shards and the manifest that describes them."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindtrain import console
from mindtrain.errors import DataError
from mindtrain.paths import fsync
from mindtrain.tokenizer.base import Tokenizer

FORMAT_VERSION = 1
MANIFEST_FILE = "manifest.json"
SHARD_TOKENS = 2**25
_PROGRESS_FILE = "progress.json"
_MAX_FINDINGS = 30  # Each record could have keys of its own.
_OPEN_SHARDS = 256  # Each memory map holds a file descriptor.


@dataclass
class SourceRecord:
    """What one file gave. The files' tokens follow each other in the stream."""

    documents: int = 0
    tokens: int = 0
    bytes: int = 0
    unknown_tokens: int = 0
    control_tokens: int = 0  # This counts those that the text spells.
    title_lines: int = 0
    text_field: str | None = None
    skipped: dict[str, int] = field(default_factory=dict)  # The key is the reason.
    skipped_lines: dict[str, list[int]] = field(default_factory=dict)  # It keeps the first few.
    # By kind and then by name, each has its records, its characters and its first line.
    findings: dict[str, dict[str, list[int]]] = field(default_factory=dict)

    def skip(self, reason: str, line: int) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + 1
        if self.skipped[reason] <= 5:
            self.skipped_lines.setdefault(reason, []).append(line)

    def note(self, kind: str, characters: Mapping[str, int], line: int) -> None:
        """Counts one record under each of these names."""
        for name, count in characters.items():
            tallies = self.findings.setdefault(kind, {})
            name = name if name in tallies or len(tallies) < _MAX_FINDINGS else "others"
            tally = tallies.setdefault(name, [0, 0, line])
            tally[0], tally[1] = tally[0] + 1, tally[1] + count


def file_spans(sources: Iterable[SourceRecord]) -> list[range]:
    """Returns where each file's tokens lie in the stream."""
    bounds = itertools.accumulate((source.tokens for source in sources), initial=0)
    return [range(*pair) for pair in itertools.pairwise(bounds)]


class ShardWriter:
    def __init__(self, folder: Path, tokenizer: Tokenizer, shard_tokens: int) -> None:
        self._folder = folder
        self._tokenizer = tokenizer
        self._shard_tokens = shard_tokens
        self._dtype = "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"
        self._shards: list[dict[str, Any]] = []
        self._digest = hashlib.sha256()
        self._synced = 0

    def resume(self, files: int) -> tuple[int, list[SourceRecord]]:
        """Returns the pieces done and the sources as last saved, and drops all later tokens."""
        try:
            progress = json.loads((self._folder / _PROGRESS_FILE).read_bytes())
            for shard in progress["shards"]:
                path, size = self._folder / shard["file"], shard["tokens"]
                tokens = np.fromfile(path, _little_endian(self._dtype), size)
                for start in range(0, len(tokens), 2**20):
                    self._digest.update(tokens[start : start + 2**20].astype("<u4").tobytes())
                os.truncate(path, tokens.nbytes)
            if self._digest.hexdigest() != progress["sha256"]:
                raise ValueError("the shards are not those that were noted")
            done, sources = progress["done"], list(map(source_record, progress["sources"]))
            self._shards = progress["shards"]
            console.say(
                f"Going on after the {sum(s.tokens for s in sources):,} tokens done before."
            )
        except (OSError, ValueError, KeyError, TypeError):
            self._digest = hashlib.sha256()
            done, sources = 0, [SourceRecord() for _ in range(files)]
        kept = {shard["file"] for shard in self._shards}
        for path in self._folder.glob("*.bin"):
            if path.name not in kept:
                path.unlink()
        return done, sources

    def save_progress(self, done: int, sources: list[SourceRecord]) -> None:
        """Saves only when a shard has been finished since the last time."""
        if len(self._shards) - 1 > self._synced:
            for shard in self._shards[self._synced :]:
                fsync(self._folder / shard["file"])
            self._synced = len(self._shards) - 1
            self._write_manifest(_PROGRESS_FILE, sources, done=done)

    def write(self, tokens: NDArray[np.integer]) -> None:
        self._digest.update(tokens.astype("<u4").tobytes())
        while len(tokens):
            if not self._shards or self._shards[-1]["tokens"] == self._shard_tokens:
                self._shards.append({"file": f"{len(self._shards):05d}.bin", "tokens": 0})
            shard = self._shards[-1]
            part, tokens = np.split(tokens, [self._shard_tokens - shard["tokens"]])
            with (self._folder / shard["file"]).open("ab") as stream:
                stream.write(part.astype(_little_endian(self._dtype)).tobytes())
            shard["tokens"] += len(part)

    def finish(self, sources: list[SourceRecord]) -> None:
        self._write_manifest(MANIFEST_FILE, sources)
        (self._folder / _PROGRESS_FILE).unlink(missing_ok=True)

    def _write_manifest(self, name: str, sources: list[SourceRecord], **more: int) -> None:
        manifest = {
            "version": FORMAT_VERSION,
            "tokenizer_sha256": self._tokenizer.sha256,
            "eos_id": self._tokenizer.eos_id,
            "dtype": self._dtype,
            "sha256": self._digest.hexdigest(),
            "shards": self._shards,
            "sources": [dataclasses.asdict(source) for source in sources],
        }
        partial = self._folder / "partial.json"
        partial.write_text(json.dumps(manifest | more, indent=1))
        partial.replace(self._folder / name)


class ShardSet:
    """The shards of one folder, read as one stream."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder = folder
        self.eos_id = tokenizer.eos_id
        try:
            manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
            self._check_origin(manifest, tokenizer)
            self.sha256: str = manifest["sha256"]
            self.sources = [source_record(source) for source in manifest["sources"]]
            self._dtype = _little_endian(manifest["dtype"])
            self._files = [folder / shard["file"] for shard in manifest["shards"]]
            sizes = [shard["tokens"] for shard in manifest["shards"]]
            for file, size in zip(self._files, sizes, strict=True):
                if file.stat().st_size != size * self._dtype.itemsize:
                    raise ValueError(f"{file.name} has the wrong size")
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._error(f"are damaged ({error})") from None
        self._starts: list[int] = [0, *itertools.accumulate(sizes)]
        self._shard = functools.lru_cache(_OPEN_SHARDS)(self._map)

    def keep_open(self) -> None:
        """A shard that is mapped can still be read after someone has deleted the cache."""
        for index in range(min(len(self._files), _OPEN_SHARDS)):
            self._shard(index)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        return self._read(start, stop, self._shard)

    def read_once(self, start: int, stop: int) -> NDArray[np.int64]:
        """Keeps no shard mapped, since its pages would count as this process's memory."""
        return self._read(start, stop, self._map)

    def _read(
        self, start: int, stop: int, shard: Callable[[int], NDArray[Any]]
    ) -> NDArray[np.int64]:
        tokens = np.empty(stop - start, dtype=np.int64)
        position = start
        while position < stop:
            index = bisect.bisect_right(self._starts, position) - 1
            first = self._starts[index]
            part = shard(index)[position - first : stop - first]
            tokens[position - start : position - start + len(part)] = part
            position += len(part)
        return tokens

    def _map(self, index: int) -> NDArray[Any]:
        # A plain view of the map is much quicker to slice.
        return np.asarray(np.memmap(self._files[index], self._dtype, mode="r"))

    def _check_origin(self, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
        if manifest["version"] != FORMAT_VERSION:
            raise self._error(f"have format {manifest['version']}, not {FORMAT_VERSION}")
        theirs = f"{manifest['tokenizer_sha256']}, end token {manifest['eos_id']}"
        ours = f"{tokenizer.sha256}, end token {tokenizer.eos_id}"
        if theirs != ours:
            raise self._error(f"come from another tokenizer ({theirs}) than this one ({ours})")

    def _error(self, problem: str) -> DataError:
        return DataError(
            f"The shards in {self.folder} {problem}. Delete that folder to have them made again."
        )


def _little_endian(name: str) -> np.dtype[Any]:
    return np.dtype(name).newbyteorder("<")


def source_record(entry: dict[str, Any]) -> SourceRecord:
    """Ignores unknown keys, so that adding one needs no new format version."""
    known = {f.name for f in dataclasses.fields(SourceRecord)}
    return SourceRecord(**{key: value for key, value in entry.items() if key in known})
