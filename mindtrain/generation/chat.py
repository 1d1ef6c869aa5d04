"""A conversation with a model."""

import itertools
import json
from collections.abc import Iterator

from mindtrain.console import say
from mindtrain.data.chat.conversations import Message
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.chat.tools import Toolbox
from mindtrain.errors import DataError
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.replies import ChatFormat
from mindtrain.generation.request import Request


class Chat:
    def __init__(
        self,
        engine: Engine,
        sampling: SamplingConfig,
        system: str | None,
        think: bool | None,
        toolbox: Toolbox | None = None,
        max_turns: int = 1,  # of the model's, in one answer
    ) -> None:
        self.history: list[Message] = []
        self._engine, self._sampling, self._context = engine, sampling, engine.context
        self._format, self._think = ChatFormat(engine.tokenizer), think
        self._template = self._format.template if toolbox else ChatTemplate(engine.tokenizer)
        self._opening = [{"role": "system", "content": system}] if system else []
        self._toolbox, self._max_turns = toolbox, max_turns

    def reply(self, text: str) -> Iterator[str]:
        history = [*self.history, {"role": "user", "content": text}]
        for turn in range(1, self._max_turns + 1):
            yield from self._take_turn(history)
            if not (self._toolbox and (calls := self.history[-1].get("tool_calls"))):
                return
            if turn == self._max_turns:
                say(f"(It still calls tools after {turn} turn(s). See --max-turns.)")
                self.history[-1].pop("tool_calls")
                return
            history = [*self.history, *(_shown(call, self._toolbox) for call in calls)]

    def _take_turn(self, history: list[Message]) -> Iterator[str]:
        history, prompt = self._fit_to_context(history)
        markers = self._format.markers if self._toolbox else {}
        request = Request(prompt, self._sampling, self._format.ends, markers=markers)
        answer, pieces = self._engine.stream(request)
        try:
            yield from (
                self._without_calls(pieces, prompt, self._toolbox) if self._toolbox else pieces
            )
        finally:  # The user has seen an interrupted answer too, so it joins the history.
            self._engine.cancel(answer)
            self.history = [*history, {"role": "assistant", "content": answer.text}]
        if answer.finish == "length":
            say(
                f"\n(Cut off after {len(answer.ids):,} tokens. See --max-new-tokens and --context.)"
            )
        elif self._toolbox:
            self.history[-1] = self._format.message(answer, self._toolbox.names)

    def _without_calls(
        self, pieces: Iterator[str], prompt: list[int], toolbox: Toolbox
    ) -> Iterator[str]:
        parser, was_thinking = self._format.parser(prompt, toolbox.names), False
        for piece in itertools.chain(pieces, [None]):
            for part in parser.add(piece or "", is_last=piece is None):
                if part.kind != "call":
                    yield ("\n\n" if was_thinking and part.kind == "content" else "") + part.text
                    was_thinking = part.kind == "reasoning"

    def keep_last(self, exchanges: int) -> None:
        starts = _exchange_starts(self.history)
        self.history = self.history[starts[-exchanges:][0] :] if starts and exchanges else []

    def _fit_to_context(self, history: list[Message]) -> tuple[list[Message], list[int]]:
        """Drops the oldest exchanges until an answer has room. Returns the rest, and its prompt."""
        wanted = min(self._sampling.max_new_tokens, self._context // 3)
        tools, starts = self._toolbox and self._toolbox.schemas, _exchange_starts(history)
        for first in starts:
            prompt = self._template.prompt(self._opening + history[first:], self._think, tools)
            if len(prompt) + wanted <= self._context:
                break
        if len(prompt) >= self._context:
            raise DataError(
                f"That makes {len(prompt):,} tokens, and the context is {self._context:,}. "
                "Shorten it, or raise --context."
            )
        if first:
            count = starts.index(first)
            say(f"(Forgot the oldest {count} exchange(s), to stay within the context.)")
        return history[first:], prompt


def _exchange_starts(history: list[Message]) -> list[int]:
    return [index for index, message in enumerate(history) if message["role"] == "user"]


def _shown(call: Message, toolbox: Toolbox) -> Message:
    """Makes the call. As JSON, neither side can hold a terminal's escapes."""
    result, function = toolbox.answer(call), call["function"]
    asked, given = (
        json.dumps(x, ensure_ascii=False) for x in (function["arguments"], result["content"])
    )
    say(f"({function['name']} {asked:.200} gave {given:.200})")
    return result
