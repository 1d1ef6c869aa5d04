"""Continuous batching: which tokens of which sequences go into the next pass.

Sequences are served in the order that they came. When the cache is full, the newest gives up its
blocks and waits. It later computes its tokens again, and goes on as if nothing had happened.
"""

from collections import deque
from typing import NamedTuple

from mindtrain.generation.blocks import BlockPool, block_key
from mindtrain.generation.request import Completion
from mindtrain.kernels.paged import BLOCK, Span, blocks_for


class Work(NamedTuple):
    completion: Completion
    span: Span


class Scheduler:
    def __init__(self, blocks: int, max_batch: int, pass_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self.running: list[Completion] = []
        self.waiting: deque[Completion] = deque()
        self.preemptions = 0
        self._max_batch, self._pass_tokens = max_batch, max(pass_tokens, max_batch)

    def next_pass(self) -> list[Work]:
        work: list[Work] = []
        budget = self._pass_tokens
        while budget and (len(work) < len(self.running) or self._admit()):
            completion = self.running[len(work)]
            if not self._grow(completion):
                break
            start = completion.cached
            completion.cached = stop = min(len(completion.tokens), start + budget)
            # They are offered before they are computed, so requests that come together share them.
            for index in range(start // BLOCK, stop // BLOCK):
                self.pool.publish(completion.blocks[index], _key(completion, index))
            work.append(Work(completion, Span(completion.blocks, start, stop)))
            budget -= stop - start
        return sorted(work, key=lambda item: (item.span.size, item.span.stop))

    def remove(self, completion: Completion) -> None:
        for place in (self.running, self.waiting):
            if completion in place:
                place.remove(completion)
        self.pool.release(completion.blocks)
        completion.blocks, completion.cached = [], 0

    def forget_cache(self) -> None:
        """For when it is no longer right. Running sequences compute their tokens again."""
        while self.running:
            self._preempt()
        self.pool = BlockPool(self.pool.size)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) == self._max_batch:
            return False
        completion, pool = self.waiting[0], self.pool
        shared = pool.find(_key(completion, i) for i in range(completion.first_needed // BLOCK))
        needed = blocks_for(len(completion.tokens)) - sum(map(pool.is_in_use, shared))
        # A block is left for each running sequence, or this one would soon be sent back.
        if needed + len(self.running) > pool.free:
            return False
        for block in shared:
            pool.share(block)
        completion.blocks, completion.cached = shared, len(shared) * BLOCK
        if completion.reused is None:
            completion.reused = completion.cached
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, completion: Completion) -> bool:
        """Gives it blocks for all its tokens. Returns false if it had to wait itself."""
        while len(completion.blocks) < blocks_for(len(completion.tokens)):
            if self.pool.free:
                completion.blocks.append(self.pool.take())
            elif self._preempt() is completion:
                return False
        return True

    def _preempt(self) -> Completion:
        self.remove(newest := self.running[-1])
        self.waiting.appendleft(newest)
        self.preemptions += 1
        return newest


def _key(completion: Completion, index: int) -> bytes:
    keys = completion.block_keys
    while (count := len(keys)) <= index:
        before = keys[-1] if keys else repr(completion.request.adapter).encode()
        keys.append(block_key(before, completion.tokens[count * BLOCK : (count + 1) * BLOCK]))
    return keys[index]
