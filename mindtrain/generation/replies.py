"""Takes a streamed reply apart into reasoning, content and tool calls."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from mindtrain.data.chat import extras
from mindtrain.data.chat.messages import Message
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.generation.request import Completion
from mindtrain.generation.text import unfinished_length
from mindtrain.tokenizer.base import DATA_TOKENS, Tokenizer

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str  # A call's is its arguments, as JSON.
    tool: str = ""


class ReplyParser:
    """The parts do not depend on how the text was cut. What is no valid call stays content."""

    def __init__(self, is_thinking: bool, tools: Collection[str], has_bare_calls: bool) -> None:
        """`is_thinking` if the prompt has opened the reasoning. A bare call is a reply of JSON."""
        self._tools, self._has_bare_calls = tools, has_bare_calls and bool(tools)
        self._read = self._reasoning if is_thinking else self._opening
        self._held, self._skips_space = "", is_thinking

    def add(self, text: str, is_last: bool = False) -> list[Part]:
        self._held += text
        parts, read = list[Part](), None
        while read != self._read:  # Each reader takes what it can, and may hand over to another.
            read = self._read
            if self._skips_space:
                self._held = self._held.lstrip()
                self._skips_space = not self._held
            parts += read(is_last)
        return [part for part in parts if part.text]

    def _opening(self, is_last: bool) -> Iterator[Part]:
        start = self._held.lstrip()
        if start.startswith(THINK):
            self._held, self._read, self._skips_space = start[len(THINK) :], self._reasoning, True
        elif self._has_bare_calls and start.startswith(("{", "[")):
            if is_last:
                yield from self._calls(start) or [Part("content", self._held)]
        elif is_last or not THINK.startswith(start):
            self._read = self._content

    def _reasoning(self, is_last: bool) -> Iterator[Part]:
        text, tag, rest = self._held.partition(END_THINK)
        if tag or is_last:
            yield Part("reasoning", text.rstrip())
            self._held, self._read, self._skips_space = rest, self._opening, True
        else:
            yield Part("reasoning", self._take_before(END_THINK))

    def _content(self, is_last: bool) -> Iterator[Part]:
        if not self._tools or (is_last and CALL not in self._held):
            text, self._held = self._held, ""
        elif CALL in self._held:
            text, self._read = self._held.partition(CALL)[0].rstrip(), self._call
            self._held = self._held[len(text) :]
        else:
            text = self._take_before(CALL)
        yield Part("content", text)

    def _call(self, is_last: bool) -> Iterator[Part]:
        text, tag, rest = self._held.partition(END_CALL)
        if tag or is_last:
            calls = self._calls(text.partition(CALL)[2])
            yield from calls or [Part("content", text + tag)]
            self._held, self._read, self._skips_space = rest, self._content, bool(calls)

    def _take_before(self, tag: str) -> str:
        """Leaves what may start the tag, and the white space before that."""
        text = self._held[: len(self._held) - unfinished_length(self._held, [tag])].rstrip()
        self._held = self._held[len(text) :]
        return text

    def _calls(self, text: str) -> list[Part]:
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            value, calls = json.loads(text), []
            for call in value if isinstance(value, list) else [value]:
                arguments = call.get("arguments", call.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if call["name"] not in self._tools or not isinstance(arguments, dict):
                    return []
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                calls.append(Part("call", written, call["name"]))
            return calls
        return []


class ChatFormat:
    """How one model writes its turns."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, control = tokenizer, tokenizer.control_tokens()
        # What a client or a tool has sent stays text, even if the training data spelled tokens.
        self.template = template = ChatTemplate(tokenizer.with_settings({DATA_TOKENS: []}))
        self.ends = template.stop_ids
        self.markers = {control[tag]: tag for tag in TAGS if tag in control}
        self._has_tagged_calls = CALL in template.source or extras.CALLS in template.unknown_parts

    def opens_reasoning(self, prompt: Sequence[int]) -> bool:
        end = "".join(self.markers.get(t) or self._tokenizer.decode([t]) for t in prompt[-16:])
        return end.rstrip().endswith(THINK)

    def parser(self, prompt: Sequence[int], tools: Collection[str]) -> ReplyParser:
        return ReplyParser(self.opens_reasoning(prompt), tools, not self._has_tagged_calls)

    def message(self, completion: Completion, tools: Collection[str]) -> Message:
        """A reply without calls keeps its text as it is, with any reasoning."""
        parts = self.parser(completion.request.prompt, tools).add(completion.text, is_last=True)
        calls = [
            {"type": "function", "function": {"name": p.tool, "arguments": json.loads(p.text)}}
            for p in parts
            if p.kind == "call"
        ]
        if not calls:
            return {"role": "assistant", "content": completion.text}
        content, thought = (
            "".join(p.text for p in parts if p.kind == kind) for kind in ("content", "reasoning")
        )
        reasoning = {"reasoning_content": thought} if thought else {}
        return {"role": "assistant", "content": content, **reasoning, "tool_calls": calls}
