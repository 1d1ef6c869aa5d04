"""Packing stretches of a token stream into rows, with no padding and nothing left over."""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindtrain.data.loading.order import row_at
from mindtrain.data.storage.cache import hash_of
from mindtrain.data.storage.shards import ShardSet


class Row(NamedTuple):
    """Both of one length: `Rows.length`, or less in the last row, which the loader pads."""

    input_ids: NDArray[np.int64]
    targets: NDArray[np.int64]


class PackedRow(NamedTuple):
    input_ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64]
    sequences: NDArray[np.int64]  # their numbers


class RowSet(ABC):
    length: int
    eos_id: int
    tokens: int
    fingerprint: str
    is_packed = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row | PackedRow: ...

    def __iter__(self) -> Iterator[Row | PackedRow]:
        return (self[index] for index in range(len(self)))

    def at(self, seed: int, position: int) -> Row | PackedRow:
        """The row at this position of a run."""
        return self[row_at(seed, len(self), position)]

    def passes(self, rows: int) -> list[float]:
        """How often a run of so many rows goes through each source that has a weight."""
        return [rows / len(self)]


class Rows(RowSet):
    """Every token of `spans` is a target once. The first token of a span follows an eos."""

    def __init__(self, shards: ShardSet, spans: Sequence[range], length: int) -> None:
        self._shards = shards
        self._spans = [span for span in spans if span]
        self._starts = [0, *itertools.accumulate(map(len, self._spans))]
        self.length = length
        self.eos_id = shards.eos_id
        self.tokens = self._starts[-1]
        bounds = [(span.start, span.stop) for span in self._spans]
        self.fingerprint = hash_of(shards.sha256, bounds, length)

    def __len__(self) -> int:
        return -(-self.tokens // self.length)

    def __getitem__(self, index: int) -> Row:
        position = range(len(self))[index] * self.length
        stop = min(position + self.length, self.tokens)
        windows = []
        while position < stop:
            which = bisect.bisect_right(self._starts, position) - 1
            span, first = self._spans[which], self._starts[which]
            part = span[position - first : stop - first]
            if part.start == span.start:
                windows.append(np.insert(self._shards.read(part.start, part.stop), 0, self.eos_id))
            else:
                windows.append(self._shards.read(part.start - 1, part.stop))
            position += len(part)
        return Row(
            input_ids=np.concatenate([window[:-1] for window in windows]),
            targets=np.concatenate([window[1:] for window in windows]),
        )
