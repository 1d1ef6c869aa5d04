"""A conversation with a model."""

from collections.abc import Iterator

from mindtrain.console import say
from mindtrain.data.chat.conversations import Message
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import DataError
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.request import Request


class Chat:
    def __init__(
        self, engine: Engine, sampling: SamplingConfig, system: str | None, think: bool | None
    ) -> None:
        self.history: list[Message] = []
        self._engine, self._sampling, self._context = engine, sampling, engine.context
        self._template, self._think = ChatTemplate(engine.tokenizer), think
        self._opening = [{"role": "system", "content": system}] if system else []

    def reply(self, text: str) -> Iterator[str]:
        history, prompt = self._fit_to_context([*self.history, {"role": "user", "content": text}])
        answer, pieces = self._engine.stream(
            Request(prompt, self._sampling, self._template.stop_ids)
        )
        try:
            yield from pieces
        finally:  # The user has seen an interrupted answer too, so it joins the history.
            self.history = [*history, {"role": "assistant", "content": answer.text}]
        if answer.finish == "length":
            say(
                f"\n(Cut off after {len(answer.ids):,} tokens. See --max-new-tokens and --context.)"
            )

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
