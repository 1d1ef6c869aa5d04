"""The one engine behind `generate`, `chat`, `serve`, exams and reinforcement learning.

Requests come and go at any time. Each `step` is one pass of the model: the scheduler chooses its
tokens, the runner computes them, and every sequence that has caught up gets its next token. An
engine belongs to one thread.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

import torch
from torch import Tensor

from mindtrain.backends.memory import unused_memory
from mindtrain.console import format_bytes
from mindtrain.errors import CheckpointError, ConfigError, MindtrainError
from mindtrain.generation.config import EngineConfig
from mindtrain.generation.loading import stream_dtype
from mindtrain.generation.request import Completion, Request, Score, Update
from mindtrain.generation.runner import Runner
from mindtrain.generation.sampling import choose_tokens, describe_draws, penalised, score_tokens
from mindtrain.generation.scheduler import Scheduler, Work
from mindtrain.kernels.choice import REFERENCES
from mindtrain.kernels.cpu_decoding import in_layout_of
from mindtrain.kernels.loss import MIN_CHUNK_TOKENS, HeadInputs
from mindtrain.kernels.paged import BLOCK, KVCache, blocks_for, usual_pass_tokens
from mindtrain.model.gpt import GPT
from mindtrain.tokenizer.base import Tokenizer

NOT_FINITE = (
    "The model's logits are not finite. Use a checkpoint from before it diverged, or in place of "
    "fp16, another --precision."
)
_CACHE_SHARE = 0.75  # of the free memory; the rest is for a pass's activations and logits
_USUAL_HOST_CACHE = 2**30  # The host's memory is shared with other programs.


class Engine:
    def __init__(self, model: GPT, tokenizer: Tokenizer, config: EngineConfig) -> None:
        self.model, self.tokenizer, self.config = model, tokenizer, config
        shape, self.device = model.config, next(model.parameters()).device
        self._kernels = model.kernels or REFERENCES
        dtype = stream_dtype(model)
        self.token_bytes = 2 * shape.num_layers * shape.kv_heads * shape.head_width * dtype.itemsize
        # The last token is never an input, and so needs no position.
        wanted = min(config.context or shape.reach, shape.max_positions + 1)
        blocks = self._cache_blocks(wanted)
        self.context = min(wanted, blocks * BLOCK)
        cache = KVCache(
            shape.num_layers, blocks, shape.kv_heads, shape.head_width, dtype, self.device
        )
        pass_tokens = config.pass_tokens or usual_pass_tokens(self.device.type)
        self.scheduler = Scheduler(blocks, config.max_batch, pass_tokens)
        self.runner = Runner(model, self._kernels, cache, config.cuda_graphs)

    def reserve_memory(self) -> int:
        """Returns the cache's bytes. A host would otherwise give it its pages only as it fills."""
        return self.runner.cache.store.zero_().nbytes

    def release(self) -> None:
        """Frees its memory now. Adapters' hooks would keep the model until a garbage collection."""
        self.model.to_empty(device="meta")
        del self.runner

    def submit(self, request: Request) -> Completion:
        if len(request.prompt) >= self.context:
            raise ConfigError(
                f"The prompt has {len(request.prompt):,} tokens, and the KV cache takes "
                f"{self.context - 1:,}. Shorten it, or free some memory."
            )
        completion = Completion(request, self.tokenizer, self.context)
        self.scheduler.waiting.append(completion)
        return completion

    def cancel(self, completion: Completion) -> None:
        if not completion.finish:
            completion.end("cancelled")
        self.scheduler.remove(completion)  # Ctrl-C may have come between its end and its removal.

    @torch.inference_mode()
    def step(self) -> list[Update]:
        try:
            if not (work := self.scheduler.next_pass()):
                return []
            inputs, numbers = self.runner.forward(work)
            ends = list(accumulate(span.size for _, span in work))
            self._score_prompts(work, ends, inputs, numbers)
            ready = {
                end - 1: completion
                for (completion, span), end in zip(work, ends, strict=True)
                if span.stop == len(completion.tokens)
            }
            if not ready:
                return []
            updates = self._add_tokens(
                [*ready.values()], self.runner.logits(inputs, numbers, [*ready])
            )
        except BaseException:  # Blocks have been offered that may not have been written.
            self.scheduler.forget_cache()
            raise
        for update in updates:
            if update.finish:
                self.scheduler.remove(update.completion)
        return updates

    def stream(self, request: Request) -> tuple[Completion, Iterator[str]]:
        """For an engine with one user. Closing the iterator cancels the request."""
        completion = self.submit(request)

        def pieces() -> Iterator[str]:
            try:
                while not completion.finish:
                    yield from filter(None, (update.text for update in self.step()))
            finally:
                self.cancel(completion)
            refuse_if_failed(completion)

        return completion, pieces()

    def run(self, requests: Iterable[Request]) -> Iterator[Completion]:
        """Yields the completions in order. Requests are read as places in the batch come free."""
        remaining, begun = iter(requests), list[Completion]()
        while True:
            room = max(0, self.config.max_batch - len(self.scheduler.waiting))
            begun += map(self.submit, islice(remaining, room))
            if not begun:
                return
            self.step()
            while begun and begun[0].finish:
                yield refuse_if_failed(begun.pop(0))

    @torch.inference_mode()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copies whole tensors into the model's, by name, so recorded graphs stay valid.

        Those that are left out stay, as a frozen base does. Running requests go on with the new.
        """
        own = dict(self.model.named_parameters())
        self.scheduler.forget_cache()
        for name, tensor in weights:
            if name not in own or own[name].shape != in_layout_of(own[name], tensor).shape:
                raise CheckpointError(
                    f"The engine's model has no {name} of shape {list(tensor.shape)}."
                )
            own[name].copy_(in_layout_of(own[name], tensor))

    def _cache_blocks(self, context: int) -> int:
        free, config = unused_memory(self.device), self.config
        affordable = int(free * _CACHE_SHARE) // self.token_bytes
        if config.cache_tokens and config.cache_tokens * self.token_bytes > free:
            raise ConfigError(
                f"A KV cache of {config.cache_tokens:,} tokens takes "
                f"{format_bytes(config.cache_tokens * self.token_bytes)}, and {format_bytes(free)} "
                f"is free. Use --cache-tokens {affordable}, or leave it out."
            )
        if self.device.type != "cuda":
            affordable = min(affordable, max(context, _USUAL_HOST_CACHE // self.token_bytes))
        batch = config.max_batch * blocks_for(context) * BLOCK
        return max(1, blocks_for(config.cache_tokens or min(batch, affordable)))

    def _add_tokens(self, completions: list[Completion], logits: Tensor) -> list[Update]:
        requests = [completion.request for completion in completions]
        # The model may have more ids than the tokenizer. They count in a score, but are not chosen.
        known = penalised(logits, completions)[:, : self.tokenizer.vocab_size]
        draws = [completion.random.random() for completion in completions]
        tokens = choose_tokens(known, [request.sampling for request in requests], draws)
        scores: dict[int, Score] = {}
        if rows := [row for row, request in enumerate(requests) if request.logprobs is not None]:
            wanted = (
                [requests[row].logprobs or 0 for row in rows],
                [requests[row].candidates for row in rows],
            )
            scores = dict(zip(rows, score_tokens(logits[rows], tokens[rows], *wanted), strict=True))
        if rows := [row for row, request in enumerate(requests) if request.keeps_draws]:
            own = (known, tokens) if len(rows) == len(requests) else (known[rows], tokens[rows])
            temperatures = [requests[row].sampling.temperature for row in rows]
            for row, draw in zip(rows, describe_draws(*own, temperatures), strict=True):
                completions[row].draws.append(draw)
        chosen, failed = torch.stack((tokens, ~logits.sum(dim=1).isfinite())).tolist()
        return [
            completion.end("error") if failed[row] else completion.add(chosen[row], scores.get(row))
            for row, completion in enumerate(completions)
        ]

    def _score_prompts(
        self, work: list[Work], ends: list[int], inputs: HeadInputs, numbers: Tensor
    ) -> None:
        wanted = [
            (end - span.stop + position, completion.tokens[position + 1], completion)
            for (completion, span), end in zip(work, ends, strict=True)
            for position in range(
                completion.first_needed, min(span.stop, completion.prompt_length - 1)
            )
        ]
        size = max(
            MIN_CHUNK_TOKENS, self._kernels.scoring_chunk_logits // self.model.config.vocab_size
        )
        for start in range(0, len(wanted), size):  # All of a pass's logits are never held.
            places, tokens, completions = zip(*wanted[start : start + size], strict=True)
            likeliest = [completion.request.logprobs or 0 for completion in completions]
            logits = self.runner.logits(inputs, numbers, places)
            scores = score_tokens(logits, numbers.new_tensor(tokens), likeliest, [()] * len(places))
            for completion, score in zip(completions, scores, strict=True):
                completion.prompt_scores.append(score)


def refuse_if_failed(completion: Completion) -> Completion:
    if completion.finish == "error":
        raise MindtrainError(NOT_FINITE)
    return completion
