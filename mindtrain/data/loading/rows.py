"""Cutting a token stream into training and held-out rows, and the order in which they come."""

import bisect
import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindtrain.constants import IGNORED
from mindtrain.data.storage.cache import hash_of
from mindtrain.data.storage.shards import ShardSet
from mindtrain.seeds import derive_seed

_HELD_OUT_FRACTION = 0.01
_MAX_HELD_OUT_TOKENS = 250_000
# A shorter tail would be little more than its eos, so its file passes its share to the next.
_MIN_TAIL_TOKENS = 64
_MAX_SHIFT_TOKENS = 2**20
_ROUNDS = 6
_MASK_64 = 2**64 - 1


class Row(NamedTuple):
    """The arrays are [length], or shorter where the loader has to pad."""

    input_ids: NDArray[np.int64]
    targets: NDArray[np.int64]
    positions: NDArray[np.int64] | None = None  # Only a packed row has these two.
    sequences: NDArray[np.int64] | None = None  # These are the sequences' numbers in the data.


class RowSet(ABC):
    length: int
    eos_id: int
    tokens: int
    fingerprint: str
    is_packed = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def at(self, seed: int, position: int) -> Row:
        """Returns the row at this position of a run."""
        return self[row_at(seed, len(self), position)]

    def passes(self, rows: int) -> list[float]:
        """Returns how often a run of so many rows goes through each source that has a weight."""
        return [rows / len(self)]


class Rows(RowSet):
    """Every token of `spans` is a target once, except for the `bos_id` that starts a document.

    The first token of a span follows that id or, without one, an eos.
    """

    def __init__(
        self,
        shards: ShardSet,
        spans: Sequence[range],
        length: int,
        bos_id: int | None = None,
        shifts: bool = False,  # Each epoch after the first starts at another token.
    ) -> None:
        self._shards, self._bos_id, self._shifts = shards, bos_id, shifts
        self._opening = shards.eos_id if bos_id is None else bos_id
        if bos_id is not None:
            spans = [s[1:] if s[1:] and shards.read(s[0], s[1]) == bos_id else s for s in spans]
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
        return self._row(index, shift=0)

    def at(self, seed: int, position: int) -> Row:
        epoch = position // len(self)
        shift = derive_seed(seed, "shift", epoch) % self.length if self._shifts and epoch else 0
        return self._row(row_at(seed, len(self), position), shift)

    def _row(self, index: int, shift: int) -> Row:
        position = range(len(self))[index] * self.length
        left, windows = min(self.length, self.tokens - position), []
        position += shift
        while left:
            position %= self.tokens  # What the shift has skipped comes at the end.
            which = bisect.bisect_right(self._starts, position) - 1
            span, first = self._spans[which], self._starts[which]
            part = span[position - first :][:left]
            if part.start == span.start:
                tokens = self._shards.read(part.start, part.stop)
                windows.append(np.insert(tokens, 0, self._opening))
            else:
                windows.append(self._shards.read(part.start - 1, part.stop))
            position, left = position + len(part), left - len(part)
        targets = np.concatenate([window[1:] for window in windows])
        if self._bos_id is not None:  # A model is always given it, and never has to predict it.
            targets[targets == self._bos_id] = IGNORED
        return Row(np.concatenate([window[:-1] for window in windows]), targets)


class MixedRows(Rows):
    """Holds the rows of several sources. In a run, each has its share and its own epochs."""

    def __init__(
        self,
        shards: ShardSet,
        spans: Sequence[Sequence[range]],
        length: int,
        weights: Sequence[float],
        bos_id: int | None = None,
        shifts: bool = False,
    ) -> None:
        super().__init__(shards, [span for source in spans for span in source], length, bos_id)
        self._parts = parts = [Rows(shards, source, length, bos_id, shifts) for source in spans]
        self._weights = [Fraction(weight).limit_denominator(10**12) for weight in weights]
        self._shares = [weight / sum(self._weights) for weight in self._weights]
        # Each source takes this share of the positions that the sources before it have left.
        self._takes = [w / sum(self._weights[i:]) for i, w in enumerate(self._weights)]
        self.fingerprint = hash_of([p.fingerprint for p in parts], list(map(str, self._shares)))

    def at(self, seed: int, position: int) -> Row:
        for index, share in enumerate(self._takes):
            taken = position * share.numerator // share.denominator
            if (position + 1) * share.numerator // share.denominator > taken:
                return self._parts[index].at(derive_seed(seed, "source", index), taken)
            position -= taken
        raise AssertionError("the last source takes every position that is left")

    def passes(self, rows: int) -> list[float]:
        return [
            float(rows * s / len(part)) for s, part in zip(self._shares, self._parts, strict=True)
        ]


class CurriculumRows(RowSet):
    """A run takes so many rows from `easy`, and only then begins with `rows`."""

    def __init__(self, easy: RowSet, count: int, rows: RowSet) -> None:
        self._easy, self._count, self._rows = easy, count, rows
        self.length, self.eos_id, self.tokens = rows.length, rows.eos_id, rows.tokens
        self.is_packed = rows.is_packed
        self.fingerprint = hash_of(easy.fingerprint, count, rows.fingerprint)

    def __len__(self) -> int:
        return self._count + len(self._rows)

    def __getitem__(self, index: int) -> Row:
        is_easy = index < self._count
        return self._easy[index % len(self._easy)] if is_easy else self._rows[index - self._count]

    def at(self, seed: int, position: int) -> Row:
        if position < self._count:
            return self._easy.at(seed, position)
        return self._rows.at(seed, position - self._count)


def row_at(seed: int, row_count: int, position: int) -> int:
    """Each epoch is a new permutation of the rows, which is computed and needs no table."""
    epoch, row = divmod(position, row_count)
    keys = _round_keys(seed, row_count, epoch)
    # With very few bits, a Feistel network favours some orders.
    half_bits = max(((row_count - 1).bit_length() + 1) // 2, 3)
    # The network permutes a power of four; following its cycle leads back into range.
    while (row := _feistel(row, keys, half_bits)) >= row_count:
        pass
    return row


@functools.lru_cache(maxsize=8)
def _round_keys(seed: int, row_count: int, epoch: int) -> tuple[int, ...]:
    return tuple(derive_seed(seed, "order", row_count, epoch, i) for i in range(_ROUNDS))


def _feistel(value: int, keys: tuple[int, ...], half_bits: int) -> int:
    mask = (1 << half_bits) - 1
    left, right = value >> half_bits, value & mask
    for key in keys:
        left, right = right, left ^ (_mix(right ^ key) & mask)
    return (left << half_bits) | right


def _mix(value: int) -> int:
    """This is the finaliser of SplitMix64."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & _MASK_64
    return value ^ (value >> 31)


def default_val_fraction(tokens: int) -> float:
    return min(_HELD_OUT_FRACTION, _MAX_HELD_OUT_TOKENS / tokens)


def hold_out_tails(shards: ShardSet, fraction: float | None) -> tuple[list[range], list[range]]:
    """Returns the training and the held-out spans. With two tokens or more, neither is empty."""
    if fraction is None:
        fraction = default_val_fraction(len(shards))
    train: list[range] = []
    held_out: list[range] = []
    start, carried_tokens = 0, 0.0
    for size in (source.tokens for source in shards.sources if source.tokens):
        cut = stop = start + size
        carried_tokens += fraction * size
        if carried_tokens >= _MIN_TAIL_TOKENS or (stop == len(shards) and not held_out):
            wanted = min(max(round(carried_tokens), 1), size)
            carried_tokens -= wanted
            # The very first token always stays, so that something is left to train on.
            cut = max(_cut_near(shards, range(start, stop), wanted), 1)
            held_out.append(range(cut, stop))
        train.append(range(start, cut))
        start = stop
    return train, held_out


def _cut_near(shards: ShardSet, file: range, wanted: int) -> int:
    """Moves the cut to the nearest document's start, if the tail changes by at most a quarter."""
    exact = file.stop - wanted
    max_shift = min(min(wanted, len(file) - wanted) // 4, _MAX_SHIFT_TOKENS)
    first = max(exact - max_shift - 1, file.start)
    starts = first + 1 + np.flatnonzero(shards.read(first, exact + max_shift) == shards.eos_id)
    return int(starts[np.abs(starts - exact).argmin()]) if len(starts) else exact
