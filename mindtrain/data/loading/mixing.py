"""Drawing rows from several sources by weight."""

from collections.abc import Sequence
from fractions import Fraction

from mindtrain.data.loading.rows import PackedRow, Row, Rows
from mindtrain.data.storage.cache import hash_of
from mindtrain.data.storage.shards import ShardSet
from mindtrain.seeds import derive_seed


class MixedRows(Rows):
    """In order, all the sources' rows. In a run, each source has its share and its own epochs."""

    def __init__(
        self,
        shards: ShardSet,
        spans: Sequence[Sequence[range]],
        length: int,
        weights: Sequence[float],
    ) -> None:
        super().__init__(shards, [span for source in spans for span in source], length)
        self._parts = parts = [Rows(shards, source, length) for source in spans]
        self._weights = [Fraction(weight).limit_denominator(10**12) for weight in weights]
        self._shares = [weight / sum(self._weights) for weight in self._weights]
        # Of the positions that the sources before it have left, the share that each one takes.
        self._takes = [w / sum(self._weights[i:]) for i, w in enumerate(self._weights)]
        self.fingerprint = hash_of([p.fingerprint for p in parts], list(map(str, self._shares)))

    def at(self, seed: int, position: int) -> Row | PackedRow:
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
