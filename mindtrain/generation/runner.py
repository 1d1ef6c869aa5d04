"""Runs the model on one pass's spans, and replays passes that only decode as CUDA graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.console import say
from mindtrain.generation.adapters import Adapters
from mindtrain.generation.scheduler import Work
from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.linear import linear
from mindtrain.kernels.loss import HeadInputs
from mindtrain.kernels.paged import BLOCK, CacheView, Group, KVCache, blocks_for
from mindtrain.kernels.upload import upload
from mindtrain.model.gpt import GPT

_NARROWEST_TABLE = 64  # blocks; fewer widths make fewer graphs
Replay = Callable[[], HeadInputs]


class Runner:
    def __init__(self, model: GPT, kernels: Kernels, cache: KVCache, cuda_graphs: bool) -> None:
        self.model, self.cache, self._kernels = model, cache, kernels
        self._adapters: Adapters | None = getattr(model, "adapters", None)
        self.adapter_names = self._adapters.names if self._adapters else [None]
        self.uses_graphs = cuda_graphs and cache.store.is_cuda
        if self.uses_graphs and kernels.grouped_mm == REFERENCE:
            say("Not using CUDA graphs: on this card, the experts' kernel waits for the device.")
            self.uses_graphs = False
        self._graphs: dict[tuple[int, int], tuple[Tensor, Replay]] = {}  # by their input's shape
        self._pool: Any = None

    def forward(self, work: Sequence[Work]) -> tuple[HeadInputs, Tensor]:
        """Returns the head's inputs, with a hidden state for each token, and each one's adapter."""
        spans = [span for _, span in work]
        ids = [token for one, span in work for token in one.tokens[span.start : span.stop]]
        numbers = [self.adapter_names.index(one.request.adapter) for one, _ in work]
        if self.uses_graphs and len(ids) == len(work):
            rows, longest = _power_of_two(len(work)), blocks_for(max(s.stop for s in spans))
            width = _power_of_two(max(_NARROWEST_TABLE, longest))
            is_read_in_place = self._kernels.paged_attention == "triton"
            if is_read_in_place or rows * width <= self.cache.gathered_blocks:
                self.cache.clear_new_blocks(spans)
                used = longest if is_read_in_place else width
                table = [
                    [token, number, s.start, s.blocks[s.start // BLOCK], *s.table(used)]
                    for token, number, s in zip(ids, numbers, spans, strict=True)
                ]
                # The last row is repeated as padding. Its copies write the same keys and values.
                table += table[-1:] * (rows - len(work))
                return self._replay(upload(table, self.cache.store.device), width)
        each = [
            number for number, span in zip(numbers, spans, strict=True) for _ in range(span.size)
        ]
        tokens, adapters = upload([ids, each], self.cache.store.device)
        return self._run(tokens, adapters, self.cache.view(spans, self._kernels)), adapters

    def logits(self, inputs: HeadInputs, numbers: Tensor, places: Sequence[int]) -> Tensor:
        """Returns those of the tokens at these places of the pass: [places, vocabulary] in fp32."""
        index = upload(places, numbers.device)
        hidden = inputs.hidden[0, index]
        logits = linear(hidden, inputs.weight, inputs.bias, inputs.kernels)
        if self._adapters:
            logits = self._adapters.with_head_change(logits, hidden, numbers[index])
        return logits.float()

    def _run(self, ids: Tensor, numbers: Tensor, view: CacheView) -> HeadInputs:
        if self._adapters:
            self._adapters.numbers = numbers
        results = self.model(ids[None], head=lambda inputs: {"inputs": inputs}, kv_cache=view)
        return results["inputs"]

    def _decode(self, table: Tensor) -> HeadInputs:
        """Each row has a token, its adapter, position and block, and then its sequence's blocks."""
        ids, numbers, positions, blocks = table[:, :4].T.contiguous()
        group = Group(slice(0, len(table)), len(table), table[:, 4:])
        return self._run(ids, numbers, CacheView(self.cache, positions, blocks, [group]))

    def _replay(self, table: Tensor, width: int) -> tuple[HeadInputs, Tensor]:
        """The table may end before `width` blocks, if attention reads no further."""
        columns, shape = table.shape[1], (len(table), 4 + width)
        if shape not in self._graphs:
            static = F.pad(table, (0, shape[1] - columns))
            self._graphs[shape] = static, self._record(partial(self._decode, static))
        static, replay = self._graphs[shape]
        static[:, :columns] = table
        return replay(), static[:, 1]

    def _record(self, run: Replay) -> Replay:
        """The graphs share their memory, which is safe as each result is used before the next."""
        run()  # Kernels are compiled, and libraries set up, outside the recording.
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        try:
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                result = run()
        except RuntimeError as error:
            say(f"Not using CUDA graphs: recording failed ({str(error).splitlines()[0][:200]}).")
            self.uses_graphs = False
            return run

        def replay() -> HeadInputs:
            graph.replay()
            return result

        return replay


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
