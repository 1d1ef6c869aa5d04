"""Conversations as token ids, and which of those are the assistant's."""

import functools
import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from typing import Any, NoReturn

from mindtrain.data.chat import extras
from mindtrain.data.chat.conversations import Conversation
from mindtrain.data.chat.dropped import dropped_text
from mindtrain.data.chat.messages import Message
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer, any_token

# Unicode reserves these for a program's own use, so they can serve as placeholders.
_NON_CHARACTERS = [chr(code) for code in range(0xFDD0, 0xFDF0)]
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")
_TURN_END = "<|im_end|>"
_MAX_GAPS = 128  # The reply is tokenized again for each.
# This is the template of a tokenizer that has none.
CHATML = (
    extras.MACROS
    + r"""
{%- if tools and messages[0].role != 'system' %}
    {{- '<|im_start|>system\n' + toolbox(tools) + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ thought(message.reasoning_content) }}{% endif %}
    {{- message.content or '' }}
    {%- if tools and loop.first and message.role == 'system' %}
        {{- '\n\n' + toolbox(tools) }}
    {%- endif %}
    {%- if message.tool_calls %}{{ calls(message) }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""
).strip()


class ChatTemplate:
    """The tokenizer's template, or else ChatML. Only the template can produce a control token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._control = tokenizer, tokenizer.control_tokens()
        # If <|im_end|> is no control token, a message could spell it, so turns end with eos.
        end = _TURN_END if _TURN_END in self._control else tokenizer.spelling(tokenizer.eos_id)
        default = with_start_token(CHATML.replace(_TURN_END, end), tokenizer)
        self.source = tokenizer.chat_template or default
        self._own = extras.unextended(self.source)  # Our own rewriting is faster than Jinja's.
        self._spelled = any_token(self._control)
        # The short stretches between turns come again and again.
        self._encode_short = functools.lru_cache(1024)(tokenizer.encode_within)
        self._turn_end = re.compile(rf"\s*{self._spelled.pattern}")
        tokens = {k: v for k, v in tokenizer.settings.items() if k.endswith("_token") and v}
        own = {"eos_token": [tokenizer.eos_id], "bos_token": tokenizer.start_ids}
        self._variables = {k: "".join(map(tokenizer.spelling, ids)) for k, ids in own.items()} | {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in tokens.items()
        }

    @functools.cached_property
    def end_id(self) -> int:
        """This token ends the assistant's turn."""
        probe = _NON_CHARACTERS[0]
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": probe}]
        try:
            text = self.render(turns)
        except DataError:
            return self._tokenizer.eos_id
        end = self._turn_end.match(text.partition(probe)[2])
        return self._control[end[1]] if end else self._tokenizer.eos_id

    @property
    def is_in_use(self) -> bool:
        """Some base models come with a template, but none is set to stop where its turns end."""
        return bool(self._tokenizer.chat_template) and self.end_id in self._tokenizer.end_ids

    @property
    def stop_ids(self) -> list[int]:
        """Some models name the end of a turn as their end token, and end documents with another."""
        document_ends = [self._control[end] for end in _DOCUMENT_ENDS if end in self._control]
        if not self._tokenizer.chat_template:
            return self._tokenizer.end_ids
        return sorted({*self._tokenizer.end_ids, self.end_id, *document_ends})

    def render(
        self, messages: Sequence[Message], tools: Any = None, prompt: bool = False, **more: Any
    ) -> str:
        try:
            return _compiled(self._own).render(
                self._variables | more, messages=messages, tools=tools, add_generation_prompt=prompt
            )
        except Exception as error:  # A template can raise anything.
            place = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
            raise DataError(f"The chat template fails{place}: {str(error).rstrip('.')}.") from None

    def prompt(
        self, messages: list[Message], think: bool | None = None, tools: Any = None
    ) -> list[int]:
        """Returns the ids up to where the assistant's next turn starts."""
        messages, tools, (guard, _) = self._escape_control_tokens(messages, tools)
        switches = {} if think is None else {"open_thinking": think, "enable_thinking": think}
        return self._encode(self.render(messages, tools, True, **switches), guard, [])[0]

    def after_calls(self, reply: Message, results: list[Message], think: bool | None) -> list[int]:
        """Returns the ids from the end of a turn that calls tools to the start of the next.

        They can be appended to what the model wrote. Rendering the whole conversation again would
        spell its calls in the template's way, and might drop its reasoning.
        """
        asked, stops = [{"role": "user", "content": "?"}], set(self.stop_ids)
        earlier = sum(token in stops for token in self.prompt(asked, think))
        ids = self.prompt([*asked, reply | {"content": ""}, *results], think)
        if len(ends := [place for place, token in enumerate(ids) if token in stops]) <= earlier:
            raise DataError("The chat template ends no turn with a token. Name another.")
        return ids[ends[earlier] + 1 :]

    def encode(
        self, conversation: Conversation, dropped: Counter[str] | None = None
    ) -> tuple[list[int], list[bool]]:
        """Returns the ids, and whether each is learned. `dropped` counts the text left out."""
        messages, tools, (guard, probe) = self._escape_control_tokens(
            conversation.messages, conversation.tools
        )
        text, added = self.render(messages, tools), len(messages) - len(conversation.messages)
        spans = [
            self._learned_span(text, messages, tools, i + added, probe)
            for i in conversation.target_turns
        ]
        gaps = [
            gap
            for i, span in zip(conversation.target_turns, spans, strict=True)
            for gap in _unlearned_gaps(text, span, messages[i + added].get("segments", ()))
        ]
        if dropped is not None:
            dropped.update(dropped_text(conversation, text.replace(guard, "")))
        return self._encode(text, guard, spans, gaps)

    def _escape_control_tokens(
        self, messages: list[Message], tools: Any
    ) -> tuple[Any, Any, list[str]]:
        """Breaks up each control token that the text spells, by a guard between its characters.

        Also returns two characters that the text lacks: that guard, and a placeholder.
        """
        written = json.dumps(self._inline_unsupported_parts(messages, tools), ensure_ascii=False)
        unused = [char for char in _NON_CHARACTERS if char not in written][:2]
        if len(unused) < 2:
            raise DataError("The text holds nearly all of Unicode's non-characters.")

        def guarded(value: Any) -> Any:
            if isinstance(value, dict):
                return {guarded(key): guarded(item) for key, item in value.items()}
            if isinstance(value, list):
                return [guarded(item) for item in value]
            if not isinstance(value, str):
                return value
            return self._spelled.sub(lambda found: unused[0].join(found[0]), value)

        messages, tools = guarded(json.loads(written))
        return messages, tools, unused

    def _inline_unsupported_parts(self, messages: list[Message], tools: Any) -> tuple[Any, Any]:
        """A template that knows no tools, calls or reasoning would drop them without a word."""
        write, messages = _compiled(extras.MACROS).module, [dict(m) for m in messages]
        for message in messages:
            if message["role"] == "tool" and extras.RESULTS in self.unknown_parts:
                result = f"<tool_response>\n{message['content']}\n</tool_response>"
                message |= {"role": "user", "content": result}
            if "tool_calls" in message and extras.CALLS in self.unknown_parts:
                message["content"] += write.calls(message)
            if "reasoning_content" in message and extras.REASONING in self.unknown_parts:
                message["content"] = (
                    write.thought(message["reasoning_content"]) + message["content"]
                )
        if tools and extras.TOOLS in self.unknown_parts:
            if messages[0]["role"] != "system":
                return [{"role": "system", "content": write.toolbox(tools)}, *messages], None
            messages[0]["content"] += "\n\n" + write.toolbox(tools)
        return messages, tools

    @functools.cached_property
    def unknown_parts(self) -> set[str]:
        names = {
            extras.TOOLS: "tools",
            extras.CALLS: "tool_calls",
            extras.REASONING: "reasoning_content",
        }
        unknown = {part for part, name in names.items() if name not in self._own}
        return unknown if self._knows_tool_results() else unknown | {extras.RESULTS}

    def parts_as_text(self, conversation: Conversation) -> list[str]:
        """Names those of its parts that the template does not know."""
        if not self.unknown_parts:
            return []
        messages = conversation.messages
        present = {
            extras.TOOLS: conversation.tools,
            extras.CALLS: any("tool_calls" in message for message in messages),
            extras.RESULTS: any(message["role"] == "tool" for message in messages),
            extras.REASONING: any("reasoning_content" in message for message in messages),
        }
        return [
            part for part, is_there in present.items() if is_there and part in self.unknown_parts
        ]

    def _knows_tool_results(self) -> bool:
        probe, roles = _NON_CHARACTERS[0], ("user", "assistant")
        turns = [{"role": role, "content": "?"} for role in roles]
        try:
            return probe in self.render([*turns, {"role": "tool", "content": probe}])
        except DataError:
            return "tool_calls" in self._own  # It may refuse a result that follows no call.

    @functools.cached_property
    def _reply_opening(self) -> str:
        """The template's generation prompt. Knowing it saves a rendering for most replies."""
        asked = [{"role": "user", "content": "?"}]
        try:
            prompted = self.render(asked, prompt=True)
            return prompted[_common_prefix_length(prompted, self.render(asked)) :]
        except DataError:
            return ""

    def _learned_span(
        self, text: str, messages: list[Message], tools: Any, index: int, probe: str
    ) -> range:
        """Finds this message in `text` by rendering a placeholder for it. Its end token counts."""
        probed = [
            *messages[:index],
            {"role": "assistant", "content": probe},
            *messages[index + 1 :],
        ]
        before, found, after = self.render(probed, tools).partition(probe)
        start = _common_prefix_length(text, before)
        # Some templates add to a reply what the model must then write itself.
        if index and not (self._reply_opening and text.endswith(self._reply_opening, 0, start)):
            opening = self.render(messages[:index], tools, prompt=True)
            start = min(start, len(opening)) if text.startswith(opening) else start
        stop = len(text) - _common_prefix_length(text[start:][::-1], after[::-1])
        if not (found and (end := self._turn_end.match(text, stop))):
            raise DataError(
                "The chat template does not end the assistant's turn with a control token. Name "
                "its end in --special-tokens, or use --chat-template chatml."
            )
        return range(start, end.end())

    def _encode(
        self, text: str, guard: str, spans: list[range], gaps: Sequence[range] = ()
    ) -> tuple[list[int], list[bool]]:
        def plain(start: int, stop: int) -> list[int]:
            piece = text[start:stop].replace(guard, "")
            encode = self._encode_short if len(piece) < 40 else self._tokenizer.encode_within
            return encode(piece, start == 0) if piece else []

        ids: list[int] = []
        learned: list[bool] = []
        start = 0
        for control in (*self._spelled.finditer(text), None):
            stop = control.start() if control else len(text)
            piece = plain(start, stop) + ([self._control[control[0]]] if control else [])
            # A span ends with a control token, so only its start can fall inside a piece.
            span = next((span for span in spans if stop in span), None)
            given = (
                len(piece)
                if span is None
                else _common_prefix_length(piece, plain(start, span.start))
            )
            mask = [False] * given + [True] * (len(piece) - given)
            inside = [gap for gap in gaps if start <= gap.start < stop]
            if len(inside) > _MAX_GAPS:
                raise DataError(
                    f"A reply has {len(inside):,} parts that are not learned, and the limit is "
                    f"{_MAX_GAPS}. Join them, or split the reply."
                )
            for gap in inside:
                # Nor is a token learned that has more of the gap than a space.
                first = _common_prefix_length(piece, plain(start, gap.start))
                shared = _common_prefix_length(piece, through := plain(start, gap.stop))
                last = shared + (shared < len(through) and not text[gap.stop - 1].isspace())
                mask[first:last] = [False] * len(mask[first:last])
            ids += piece
            learned += mask
            start = control.end() if control else stop
        return ids, learned


def with_start_token(source: str, tokenizer: Tokenizer) -> str:
    spelled = "".join(map(tokenizer.spelling, tokenizer.start_ids))
    return f"{{{{ {spelled!r} -}}}}\n{source}" if spelled else source


def _unlearned_gaps(text: str, span: range, segments: Sequence[Any]) -> Iterator[range]:
    """Finds the segments of a reply that are not learned, within the reply's `span` of `text`."""
    cursor = span.start
    for segment, is_learned in segments:
        # A template may write the tags of reasoning, and the space round them, in its own way.
        for piece in filter(str.strip, re.split("</?think>", segment)):
            piece = piece if piece in text[cursor : span.stop] else piece.strip()
            if (start := text.find(piece, cursor, span.stop)) >= 0:
                cursor = start + len(piece)
                yield from () if is_learned else [range(start, cursor)]


def _common_prefix_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    if isinstance(first, str) and first.startswith(second):  # type: ignore[arg-type]
        return len(second)
    return len(os.path.commonprefix([first, second]))  # type: ignore[list-item] # noqa: RUF071


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    """Sets Jinja up as transformers does, so that a template renders as its author saw it."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    # The day is fixed, or the same files would give other tokens tomorrow.
    environment.globals |= {"raise_exception": refuse, "strftime_now": date(2025, 1, 1).strftime}
    # transformers has its own tags for the assistant's text, which render as nothing.
    source = re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source)
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, and a ChainMap is slow.
    return template
