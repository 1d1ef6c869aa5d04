"""Choosing the tokens that are held out."""

import numpy as np

from mindtrain.data.storage.shards import ShardSet

DEFAULT_FRACTION = 0.01
DEFAULT_MAX_TOKENS = 250_000
# A shorter tail would be little more than its eos, so its file passes its share to the next.
_MIN_TAIL_TOKENS = 64
_MAX_SHIFT_TOKENS = 2**20


def default_fraction(tokens: int) -> float:
    return min(DEFAULT_FRACTION, DEFAULT_MAX_TOKENS / tokens)


def hold_out_tails(shards: ShardSet, fraction: float | None) -> tuple[list[range], list[range]]:
    """The training spans and the held-out spans; with two tokens or more, neither is empty."""
    if fraction is None:
        fraction = default_fraction(len(shards))
    train: list[range] = []
    held_out: list[range] = []
    start, owed = 0, 0.0
    for size in (source.tokens for source in shards.sources if source.tokens):
        cut = stop = start + size
        owed += fraction * size
        if owed >= _MIN_TAIL_TOKENS or (stop == len(shards) and not held_out):
            wanted = min(max(round(owed), 1), size)
            owed -= wanted
            # The very first token always stays, so that something is left to train on.
            cut = max(_cut_near(shards, range(start, stop), wanted), 1)
            held_out.append(range(cut, stop))
        train.append(range(start, cut))
        start = stop
    return train, held_out


def _cut_near(shards: ShardSet, file: range, wanted: int) -> int:
    """The start of the nearest document, if that changes the tail by at most a quarter."""
    exact = file.stop - wanted
    reach = min(min(wanted, len(file) - wanted) // 4, _MAX_SHIFT_TOKENS)
    first = max(exact - reach - 1, file.start)
    starts = first + 1 + np.flatnonzero(shards.read(first, exact + reach) == shards.eos_id)
    return int(starts[np.abs(starts - exact).argmin()]) if len(starts) else exact
