"""What every kind of preparation starts from, and what it gives."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from mindtrain import console
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.readers import reading_options
from mindtrain.data.loading.rows import RowSet
from mindtrain.data.sources.files import Sources, find_sources, name_some
from mindtrain.data.sources.sample import sample_files
from mindtrain.data.storage import tokenizing
from mindtrain.data.storage.cache import build_once, cache_root, file_sha256, hash_of
from mindtrain.data.storage.shards import SourceRecord
from mindtrain.errors import DataError

_SAMPLE_NOTE = (
    "No --data given: using the built-in sample, Python's help topics and standard library source."
)
# Training a tokenizer and tokenizing both need the files: they are fetched and announced once.
_found: dict[int, Sources] = {}


@dataclass(frozen=True)
class PreparedData:
    """The counts and the hash are those of `config.paths`, before anything is held out."""

    train: RowSet
    val: RowSet
    sources: list[SourceRecord]
    sha256: str  # of the tokens as little-endian uint32
    sequences: int = 0  # that packed rows number, held-out ones included
    details: dict[str, int] = field(default_factory=dict)

    @property
    def documents(self) -> int:
        return sum(source.documents for source in self.sources)

    @property
    def tokens(self) -> int:
        """With the end token after each document."""
        return sum(source.tokens for source in self.sources)

    @property
    def bytes(self) -> int:
        return sum(source.bytes for source in self.sources)

    @property
    def skipped(self) -> int:
        return sum(sum(source.skipped.values()) for source in self.sources)


def training_sources(config: DataConfig) -> Sources:
    if id(config) not in _found:
        cache = cache_root(config.cache_dir)
        sources = (
            find_sources(config.paths, cache) if config.paths else Sources(sample_files(cache))
        )
        _found[id(config)] = sources
        weakref.finalize(config, _found.pop, id(config))
        for note in sources.notes() if config.paths else [_SAMPLE_NOTE]:
            console.say(note)
    return _found[id(config)]


def held_out_files(config: DataConfig, training_files: list[Path]) -> list[Path]:
    sources = find_sources(config.val_paths, cache_root(config.cache_dir))
    for note in sources.notes():
        console.say(note)
    if config.val_fraction is not None:
        console.say("data.val_fraction is not used, because --val-data is given.")
    trained_on = {file.resolve() for file in training_files}
    if both := [file for file in sources.files if file.resolve() in trained_on]:
        console.say(
            "The held-out loss will be too good, because --val-data is also trained on: "
            f"{name_some(both, len(both))}."
        )
    return sources.files


def built_from(
    files: list[Path],
    config: DataConfig,
    kind: str,
    recipe: object,
    build: Callable[[Path], None],
) -> Path:
    """The cache folder that `build` makes from these files' content."""

    cache = cache_root(config.cache_dir)

    def content_key() -> str:
        contents = [[file_sha256(file, cache), *reading_options(file, config)] for file in files]
        return hash_of(tokenizing.RECIPE, recipe, contents)

    def build_and_check(folder: Path) -> None:
        build(folder)
        if content_key() != key:
            raise DataError("The data changed while it was read. Run again once it is complete.")

    key = content_key()
    return build_once(cache / kind, key, build_and_check, resumable=kind == "shards")
