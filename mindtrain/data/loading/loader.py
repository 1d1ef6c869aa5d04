"""Rows as batches. Ranks and micro-batches only divide the rows; they never choose them."""

import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from mindtrain.constants import IGNORED, MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.data.loading.rows import PackedRow, Row, RowSet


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
    """This rank's micro-batches for each step, from position `cursor` on, without end."""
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
    rows: RowSet, *, micro_batch: int, rank: int, world_size: int, limit: int | None = None
) -> Iterator[Batch]:
    """Each of the first `limit` rows once over all ranks, in order."""
    for share in _shares(range(len(rows))[:limit], micro_batch, rank, world_size):
        yield _batch(rows, [rows[index] for index in share], micro_batch, pin_memory=False)


def _shares(positions: range, micro_batch: int, rank: int, world_size: int) -> Iterator[range]:
    """As many on every rank, because each is a collective step; the last may be short or empty."""
    for start in range(0, len(positions), micro_batch * world_size):
        first = start + rank * micro_batch
        yield positions[first : first + micro_batch]


def _batch(rows: RowSet, chosen: Sequence[Row | PackedRow], size: int, pin_memory: bool) -> Batch:
    # Built in NumPy: torch operations in this thread would start a second pool of workers.
    input_ids = np.full((size, rows.length), rows.eos_id, dtype=np.int64)
    targets = np.full((size, rows.length), IGNORED, dtype=np.int64)
    lengths = np.zeros(size, dtype=np.int64)
    positions = np.ones_like(input_ids)  # padding only goes on from the last sequence
    sequences = np.full((size, MAX_SEQUENCES), -1, dtype=np.int64)
    for slot, row in enumerate(chosen):
        lengths[slot] = length = len(row.targets)
        input_ids[slot, :length], targets[slot, :length] = row.input_ids, row.targets
        if isinstance(row, PackedRow):
            positions[slot, :length] = row.positions
            sequences[slot, : len(row.sequences)] = row.sequences
    arrays = [input_ids, targets, lengths] + [positions, sequences] * rows.is_packed
    tensors = map(torch.from_numpy, arrays)
    return Batch(*(tensor.pin_memory() if pin_memory else tensor for tensor in tensors))


T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int = 2) -> Generator[T, None, None]:
    """The same items and the same exception, from a thread that ends when this is closed."""
    ready: queue.Queue[tuple[T] | BaseException] = queue.Queue(depth)
    closed = threading.Event()

    def produce() -> None:
        while not closed.is_set():
            try:
                ready.put((next(items),))
            except BaseException as error:
                ready.put(error)
                return

    thread = threading.Thread(target=produce, name="mindtrain-prefetch", daemon=True)
    thread.start()
    try:
        while isinstance(result := ready.get(), tuple):
            yield result[0]
        if not isinstance(result, StopIteration):
            raise result
    finally:
        closed.set()
        # The thread puts one more item at most, and needs room for it.
        with contextlib.suppress(queue.Empty):
            ready.get_nowait()
        # At interpreter exit a daemon thread is frozen, and would be waited for in vain.
        thread.join(timeout=1)
