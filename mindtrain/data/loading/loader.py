"""Rows as batches. Ranks and micro-batches only divide the rows; they never choose them."""

import itertools
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import torch

from mindtrain.constants import IGNORED, MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.data.loading.rows import Row, RowSet

T = TypeVar("T")


def training_steps(
    rows: RowSet,
    *,
    seed: int,
    cursor: int,
    global_batch: int,
    micro_batch: int,
    rank: int,
    world_size: int,
    pin_memory: bool,
) -> Generator[list[Batch], None, None]:
    """Yields this rank's micro-batches for each step, from position `cursor` on, without end."""
    cuda_device = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None

    def steps() -> Iterator[list[Batch]]:
        if cuda_device is not None:
            # A new thread starts on GPU 0, and pinning would open a context there on every rank.
            torch.cuda.set_device(cuda_device)
        for start in itertools.count(cursor, global_batch):
            shares = _shares(range(start, start + global_batch), micro_batch, rank, world_size)
            chosen = ([rows.at(seed, position) for position in s] for s in shares)
            yield [_batch(rows, some, micro_batch, cuda_device is not None) for some in chosen]

    return prefetched(steps())


def evaluation_batches(
    rows: RowSet,
    *,
    micro_batch: int,
    rank: int,
    world_size: int,
    start: int = 0,
    limit: int | None = None,
) -> Iterator[Batch]:
    """The ranks together get each row from `start` to `limit` once, in order."""
    for share in _shares(range(len(rows))[start:limit], micro_batch, rank, world_size):
        yield _batch(rows, [rows[index] for index in share], micro_batch, pin_memory=False)


def _shares(positions: range, micro_batch: int, rank: int, world_size: int) -> Iterator[range]:
    """Every rank gets as many shares, as each is a collective step. The last may be empty."""
    for start in range(0, len(positions), micro_batch * world_size):
        first = start + rank * micro_batch
        yield positions[first : first + micro_batch]


def _batch(rows: RowSet, chosen: Sequence[Row], size: int, pin_memory: bool) -> Batch:
    # This uses NumPy, as torch operations in this thread would start a second pool of workers.
    input_ids = np.full((size, rows.length), rows.eos_id, dtype=np.int64)
    targets = np.full((size, rows.length), IGNORED, dtype=np.int64)
    lengths = np.zeros(size, dtype=np.int64)
    positions = np.ones_like(input_ids)  # Padding must not look like the start of a sequence.
    sequences = np.full((size, MAX_SEQUENCES), -1, dtype=np.int64)
    for slot, row in enumerate(chosen):
        lengths[slot] = length = len(row.targets)
        input_ids[slot, :length], targets[slot, :length] = row.input_ids, row.targets
        if row.positions is not None and row.sequences is not None:
            positions[slot, :length] = row.positions
            sequences[slot, : len(row.sequences)] = row.sequences
    arrays = {"input_ids": input_ids, "targets": targets, "lengths": lengths}
    if rows.is_packed:
        arrays |= {"positions": positions, "sequences": sequences}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    return Batch(**{name: t.pin_memory() if pin_memory else t for name, t in tensors.items()})


def prefetched(items: Iterator[T], depth: int = 3) -> Generator[T, None, None]:
    """Yields the same items, none of them None, which a thread prepares ahead of time."""
    with ThreadPoolExecutor(1, "mindtrain-prefetch") as thread:
        pending = deque(thread.submit(next, items, None) for _ in range(depth))
        while (item := pending.popleft().result()) is not None:
            pending.append(thread.submit(next, items, None))
            yield item
