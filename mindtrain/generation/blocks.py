"""Which blocks of the KV cache are in use, and which still hold a prefix that may come again."""

import hashlib
import heapq
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


def block_key(before: bytes, tokens: Sequence[int]) -> bytes:
    """It stands for a block's tokens and all before them. No client can forge another's."""
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users: Counter[int] = Counter()
        self._empty = list(range(size))  # a heap, so that a lone sequence gets consecutive blocks
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key and no user, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._users)

    def take(self) -> int:
        if self._empty:
            block = heapq.heappop(self._empty)
        else:
            block = self._idle.popitem(last=False)[0]
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Returns the blocks of as many of the first keys as it has."""
        return [self._block_of[key] for key in takewhile(self._block_of.__contains__, keys)]

    def is_in_use(self, block: int) -> bool:
        return block in self._users

    def share(self, block: int) -> None:
        self._users[block] += 1
        self._idle.pop(block, None)

    def publish(self, block: int, key: bytes) -> None:
        """Offers a full block to later sequences."""
        if key not in self._block_of:
            self._block_of[key], self._key_of[block] = block, key

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # A prefix is then evicted from its end.
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                heapq.heappush(self._empty, block)
