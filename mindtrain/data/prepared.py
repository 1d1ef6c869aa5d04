"""Tokenized data as a run takes it, and what each of its sources has given."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mindtrain.data.chat.examples import TARGET_BIT, Examples
from mindtrain.data.loading.rows import RowSet
from mindtrain.data.sources.files import Sources
from mindtrain.data.storage.shards import SourceRecord

_MAX_SOURCES = 32


def name_sources(patterns: Sequence[str], found: Sources) -> dict[str, list[int]]:
    """Returns the numbers of each source's files, by a name that trackers take for a metric's.

    The sources are the paths that the user gave. One path's are its files, or else its folders.
    """
    given = [Path(pattern.partition("?")[0]) for pattern in patterns]  # A query may be secret.
    by_path = [path for path, count in zip(given, found.counts, strict=True) for _ in range(count)]
    choices = by_path, found.files, [file.parent for file in found.files]
    owners = next((paths for paths in choices if 1 < len(set(paths)) <= _MAX_SOURCES), None)
    owners = owners or [given[0] if len(given) == 1 else Path("all")] * len(found.files)
    taken = Counter(path.name for path in set(owners))
    names: dict[Path, str] = {}
    for path in dict.fromkeys(owners):
        is_clear = taken[path.name] == 1 and "*" not in path.name
        name = re.sub(r"[^\w.\-]+", "_", path.name if is_clear else "_".join(path.parts[-2:]))
        name = name.strip("._")[:80] or "data"
        names[path] = f"{name}_{len(names) + 1}" if name in names.values() else name
    files = defaultdict(list)
    for number, path in enumerate(owners):
        files[names[path]].append(number)
    return dict(files)


@dataclass(frozen=True)
class PreparedData:
    """The counts and the hash are those of `config.paths`, before anything is held out."""

    train: RowSet
    val: RowSet
    sources: list[SourceRecord]  # This has one for each file, as do `shares` and `duplicates`.
    sha256: str  # It hashes the tokens as little-endian uint32.
    files_by_source: dict[str, list[int]]
    trained_tokens: list[int]
    shares: list[float]  # of the training rows
    val_by_source: dict[str, RowSet]  # It is empty unless there are several.
    # The exact and near ones, whether or not they were removed. None if none were looked for.
    duplicates: list[tuple[int, int]] | None
    leaks: int  # the duplicates of held-out documents that are trained on
    sequences: int = 0  # This counts those in packed rows, the held-out ones included.
    details: dict[str, int] = field(default_factory=dict)
    stores: dict[int, Examples] = field(default_factory=dict)  # by their first sequence's number
    curriculum: RowSet | None = None  # the prompts of a run's first steps

    def note(self, number: int) -> dict[str, Any]:
        """Returns what the data says of a sequence besides its tokens: a label, or columns."""
        stored, own = self._find(number)
        return stored.note(own)

    def inputs(self, number: int) -> list[int]:
        """Returns a sequence without its last token, which of a prompt is a placeholder."""
        stored, own = self._find(number)
        return list((stored.sequence(own)[:-1] % TARGET_BIT).tolist())

    def _find(self, number: int) -> tuple[Examples, int]:
        first = max(start for start in self.stores if start <= number)
        return self.stores[first], number - first

    @property
    def longest_example(self) -> int:
        return max(int(stored.sizes.max()) for stored in self.stores.values())

    @property
    def documents(self) -> int:
        return sum(source.documents for source in self.sources)

    @property
    def tokens(self) -> int:
        """The end token after each document counts too."""
        return sum(source.tokens for source in self.sources)

    @property
    def bytes(self) -> int:
        return sum(source.bytes for source in self.sources)

    @property
    def skipped(self) -> int:
        return sum(sum(source.skipped.values()) for source in self.sources)

    def duplicates_in(self, files: Sequence[int]) -> dict[str, int | None]:
        found = self.duplicates
        return {
            name: sum(found[n][kind] for n in files) if found else None
            for kind, name in enumerate(("exact_duplicates", "near_duplicates"))
        }

    def by_source(self, rows: int) -> list[dict[str, Any]]:
        """Describes each source. Its `repeats` are the passes that a run of so many rows makes."""

        def describe(files: list[int]) -> dict[str, Any]:
            tokens, share = (
                sum(self.sources[n].tokens for n in files),
                sum(self.shares[n] for n in files),
            )
            drawn = share * self.train.tokens * rows / len(self.train)
            return {
                "documents": sum(self.sources[n].documents for n in files),
                "tokens": tokens,
                "share": round(share, 4),
                "repeats": round(drawn / max(1, sum(self.trained_tokens[n] for n in files)), 2),
                "bytes_per_token": round(
                    sum(self.sources[n].bytes for n in files) / (tokens or 1), 3
                ),
                **self.duplicates_in(files),
            }

        return [{"name": name} | describe(files) for name, files in self.files_by_source.items()]
