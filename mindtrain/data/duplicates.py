"""A tokenized corpus's duplicates: counting them, naming them and leaving them out."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindtrain import console
from mindtrain.data.chat.examples import Examples
from mindtrain.data.sources.files import format_examples
from mindtrain.data.storage import minhash
from mindtrain.data.storage.cache import build_once, hash_of
from mindtrain.data.storage.minhash import MATCH, Stretch
from mindtrain.data.storage.shards import SHARD_TOKENS, ShardSet, ShardWriter, file_spans
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer

Stored = ShardSet | Examples
Numbers = NDArray[np.int64]
_MATCHES, _ENDS = "matches.bin", "ends.bin"
_TOKENS_AT_A_TIME, _DOCUMENTS_AT_A_TIME = 2**17, 2**18
_EXAMPLES = 5


class Duplicates:
    """Of each group of like documents, the first is the original. Held-out files come first.

    Conversations must be equal to count, since a long system prompt makes different ones alike.
    """

    def __init__(self, stored: Stored, held_out: Stored | None, cache: Path) -> None:
        self._stored, self._cache = stored, cache
        parts = [held_out, stored] if held_out else [stored]
        layouts = [[part.sha256, [source.tokens for source in part.sources]] for part in parts]
        self._key = hash_of(minhash.CACHE_VERSION, layouts)
        folder = build_once(cache / "duplicates", self._key, lambda folder: _scan(parts, folder))
        offset = _size(held_out) if held_out else 0
        try:
            ends, matches = (
                np.memmap(folder / n, t, "r") for n, t in ((_ENDS, "<i8"), (_MATCHES, MATCH))
            )
            if len(ends) != len(matches) or ends[-1] != offset + _size(stored):
                raise ValueError("a file has the wrong size")
        except (OSError, ValueError) as error:
            raise DataError(
                f"The files in {folder} are damaged ({error}). Delete that folder to have them "
                "made again."
            ) from None
        self._first = int(np.searchsorted(ends, offset, "right"))
        self._ends, self._matches, self._offset = (
            ends[self._first :],
            matches[self._first :],
            offset,
        )
        file_ends = [span.stop for span in file_spans(stored.sources)]
        self._file_bounds = [0, *self._document_at(np.array(file_ends)).tolist()]

    @cached_property
    def counts(self) -> list[tuple[int, int]]:
        """Each file's exact and near duplicates."""
        counts = []
        for start, stop in itertools.pairwise(self._file_bounds):
            copies = sum(len(some) for some in self._copies(start, stop))
            exact = int(np.count_nonzero(self._matches["is_exact"][start:stop]))
            counts.append((exact, copies - exact))
        return counts

    def copies(self) -> Iterator[Numbers]:
        """Yields the numbers of the documents that are not originals, some at a time."""
        return self._copies(0, len(self._ends))

    def originals(self) -> Numbers:
        return np.flatnonzero(self._matches["original"] - self._first == np.arange(len(self._ends)))

    def in_spans(self, spans: Sequence[range]) -> tuple[Numbers, Numbers]:
        """Returns the documents that overlap these spans, and those that begin before one."""
        edges = self._document_at(np.array([(s[0], s[-1]) for s in spans], np.int64).reshape(-1, 2))
        inside = [np.arange(first, last + 1) for first, last in edges]
        cut = [n for s, (n, _) in zip(spans, edges, strict=True) if self._start(n) < s[0]]
        return np.concatenate([*inside, np.empty(0, np.int64)]), np.array(cut, np.int64)

    def leaks(self, held_out: Numbers, also_trained: Numbers) -> Iterator[Numbers]:
        """Yields the training documents that are like one of these, or of the held-out files'."""
        originals = self._matches["original"]
        groups, members = np.unique(originals[held_out], return_counts=True)
        yield also_trained[np.isin(originals[also_trained], groups[members > 1])]
        for start in range(0, len(originals), _DOCUMENTS_AT_A_TIME):
            some = originals[start : start + _DOCUMENTS_AT_A_TIME]
            found = start + np.flatnonzero((some < self._first) | np.isin(some, groups))
            yield np.setdiff1d(found, held_out, assume_unique=True)

    def describe(self, numbers: Iterator[Numbers], files: list[Path], noun: str) -> tuple[int, str]:
        """Counts these documents, and names the first few."""
        count, names = 0, list[str]()
        for some in numbers:
            count += len(some)
            for number in some[: _EXAMPLES - len(names)]:
                file = int(np.searchsorted(self._file_bounds, number, "right")) - 1
                names.append(f"{noun} {number - self._file_bounds[file] + 1:,} of {files[file]}")
        return count, format_examples(names, count)

    def shards_of_originals(self, tokenizer: Tokenizer) -> ShardSet:
        stream, token_bytes = self._stored, tokenizer.token_bytes()
        assert isinstance(stream, ShardSet)
        counts = self.counts
        if not any(map(sum, counts)):
            return stream

        def write(folder: Path) -> None:
            writer = ShardWriter(folder, tokenizer, SHARD_TOKENS)
            sources = [
                replace(source, documents=max(0, source.documents - sum(count)))
                for source, count in zip(stream.sources, counts, strict=True)
            ]
            for file, start, tokens in _file_stretches(stream):
                numbers = self._document_at(np.arange(start, start + len(tokens)))
                is_original = self._matches["original"][numbers] - self._first == numbers
                writer.write(tokens[is_original])
                sources[file].tokens -= int((~is_original).sum())
                sources[file].bytes -= int(token_bytes[tokens[~is_original]].sum())
            writer.finish(sources)

        key = hash_of("originals", self._key, tokenizer.sha256, tokenizer.eos_id)
        return ShardSet(build_once(self._cache / "shards", key, write), tokenizer)

    def _document_at(self, tokens: Numbers) -> Numbers:
        return np.searchsorted(self._ends, tokens + self._offset, "right")

    def _start(self, document: int) -> int:
        return int(self._ends[document - 1]) - self._offset if document else 0

    def _copies(self, start: int, stop: int) -> Iterator[Numbers]:
        for first in range(start, stop, _DOCUMENTS_AT_A_TIME):
            numbers = np.arange(first, min(first + _DOCUMENTS_AT_A_TIME, stop))
            yield numbers[self._matches["original"][numbers] - self._first != numbers]


def _size(stored: Stored) -> int:
    return sum(source.tokens for source in stored.sources)


def _file_stretches(stored: Stored) -> Iterator[tuple[int, int, Numbers]]:
    """Yields a file's number, and where some of its tokens start, and those tokens."""
    for file, span in enumerate(file_spans(stored.sources)):
        for start in span[::_TOKENS_AT_A_TIME]:
            yield file, start, stored.read_once(start, min(start + _TOKENS_AT_A_TIME, span.stop))


def _stretches(stored: Stored) -> Iterator[Stretch]:
    # A file of token ids need not close with an end token.
    file_ends = {span.stop for span in file_spans(stored.sources)}
    for _, start, tokens in _file_stretches(stored):
        if isinstance(stored, Examples):
            yield Stretch(tokens, stored.ends_between(start, start + len(tokens)) - start)
        else:
            is_end = tokens == stored.eos_id
            is_end[-1] |= start + len(tokens) in file_ends
            yield Stretch(tokens, np.flatnonzero(is_end) + 1)


def _scan(parts: list[Stored], folder: Path) -> None:
    def stretches(ends: Any, report: console.Report) -> Iterator[Stretch]:
        done = 0
        for stretch in itertools.chain.from_iterable(map(_stretches, parts)):
            ends.write((stretch.ends + done).astype("<i8").tobytes())
            yield stretch
            done += len(stretch.tokens)
            report(done)

    with (
        (folder / _ENDS).open("wb") as ends,
        console.progress("Looking for duplicates", sum(map(_size, parts))) as report,
    ):
        exact_only = isinstance(parts[0], Examples)
        minhash.find_duplicates(stretches(ends, report), folder / _MATCHES, exact_only)
