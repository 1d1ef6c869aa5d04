"""A conversation with a model."""

from collections.abc import Iterator
from dataclasses import replace

from mindtrain.console import say
from mindtrain.data.chat.conversations import Message
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import DataError
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.sampling import Generation
from mindtrain.model.gpt import GPT
from mindtrain.tokenizer.base import Tokenizer


class Chat:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        sampling: SamplingConfig,
        context: int,
        system: str | None,
        think: bool | None,
    ) -> None:
        self.history: list[Message] = []
        self._model, self._tokenizer, self._sampling = model, tokenizer, sampling
        self._template, self._context, self._think = ChatTemplate(tokenizer), context, think
        self._opening = [{"role": "system", "content": system}] if system else []

    def reply(self, text: str) -> Iterator[str]:
        history, prompt = self._fit_to_context([*self.history, {"role": "user", "content": text}])
        room = min(self._sampling.max_new_tokens, self._context - len(prompt))
        sampling, ends = replace(self._sampling, max_new_tokens=room), self._template.stop_ids
        generation = Generation(self._model, self._tokenizer, [prompt], sampling, ends)
        answer = generation.continuations[0]
        try:
            yield from (piece for _, piece in generation.pieces())
        finally:  # The user has seen an interrupted answer too, so it joins the history.
            self.history = [*history, {"role": "assistant", "content": answer.text}]
        if not answer.stopped:
            say(f"\n(Cut off after {room:,} tokens. See --max-new-tokens and --context.)")

    def _fit_to_context(self, history: list[Message]) -> tuple[list[Message], list[int]]:
        """Drops the oldest exchanges until an answer has room. Returns the rest, and its prompt."""
        wanted = min(self._sampling.max_new_tokens, self._context // 3)
        for first in range(0, len(history), 2):
            prompt = self._template.prompt(self._opening + history[first:], self._think)
            if len(prompt) + wanted <= self._context:
                break
        if len(prompt) >= self._context:
            raise DataError(
                f"That makes {len(prompt):,} tokens, and the context is {self._context:,}. "
                "Shorten it, or raise --context."
            )
        if first:
            say(f"(Forgot the oldest {first // 2} exchange(s), to stay within the context.)")
        return history[first:], prompt
