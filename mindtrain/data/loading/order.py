"""Which row comes at each position of a run: a new permutation per epoch, and no stored state."""

import functools

from mindtrain.seeds import derive_seed

_ROUNDS = 6
_MASK_64 = 2**64 - 1


def row_at(seed: int, row_count: int, position: int) -> int:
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
    """The finaliser of SplitMix64."""
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9 & _MASK_64
    value = (value ^ (value >> 27)) * 0x94D049BB133111EB & _MASK_64
    return value ^ (value >> 31)
