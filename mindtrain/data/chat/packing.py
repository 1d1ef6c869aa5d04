"""Whole examples, several to a row."""

import bisect
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from mindtrain.constants import IGNORED, MAX_SEQUENCES
from mindtrain.data.chat.examples import TARGET_BIT, Examples
from mindtrain.data.loading.rows import Row, RowSet
from mindtrain.data.storage.cache import hash_of


def pack(sizes: list[int], length: int, max_per_row: int) -> list[list[int]]:
    """Returns the indices in each row, packed by best fit with the longest first."""
    rows: list[list[int]] = []
    by_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # These are the sizes of free room that some row has, in order.
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        place = bisect.bisect_left(rooms, sizes[index])
        if place == len(rooms):
            rows.append([])
            room, row = length, rows[-1]
        else:
            room, row = rooms[place], by_room[rooms[place]].pop()
            if not by_room[room]:
                del rooms[place]
        row.append(index)
        if len(row) < max_per_row:
            room -= sizes[index]
            if not by_room[room]:
                bisect.insort(rooms, room)
            by_room[room].append(row)
    return rows


class PackedRows(RowSet):
    """Holds each chosen example once. The sequences are numbered from `first_number` on."""

    is_packed = True

    def __init__(
        self,
        examples: Examples,
        chosen: NDArray[np.int64],
        length: int,
        eos_id: int,
        packing: bool,
        first_number: int = 0,
    ) -> None:
        self._examples, self._chosen, self._first_number = examples, chosen, first_number
        sizes, most = examples.sizes[chosen], MAX_SEQUENCES // examples.group_size
        self.length, self.eos_id, self.tokens = length, eos_id, int(sizes.sum())
        self._rows = pack(examples.room[chosen].tolist(), length, most if packing else 1)
        if examples.kind == "prompts":  # In the file's order, so that --eval-rows takes any length.
            self._rows = [[index] for index in range(len(chosen))]
        self.count, self.noun = len(chosen), examples.noun
        self.fingerprint = hash_of(examples.sha256, len(chosen), length, packing)

    def __len__(self) -> int:
        return len(self._rows)

    def sequences(self, index: int) -> dict[int, NDArray[np.int64]]:
        """Returns the row's sequences by number, as they are stored."""
        group = self._examples.group_size
        numbers = [
            int(self._chosen[i]) * group + n for i in self._rows[index] for n in range(group)
        ]
        return {self._first_number + n: self._examples.sequence(n) for n in numbers}

    def __getitem__(self, index: int) -> Row:
        sequences = self.sequences(index)
        inputs = np.concatenate([tokens[:-1] for tokens in sequences.values()])
        targets = np.concatenate([tokens[1:] for tokens in sequences.values()])
        return Row(
            input_ids=inputs % TARGET_BIT,
            targets=np.where(targets >= TARGET_BIT, targets - TARGET_BIT, IGNORED),
            positions=np.concatenate([np.arange(len(tokens) - 1) for tokens in sequences.values()]),
            sequences=np.array(list(sequences)),
        )
