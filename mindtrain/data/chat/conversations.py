"""Turning every layout of record into a conversation, or a chosen and a rejected one."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mindtrain.data.chat import cells
from mindtrain.data.chat.columns import Columns, refusal
from mindtrain.data.chat.loss_marks import WEIGHTS, take_weight
from mindtrain.data.chat.messages import (
    REASONING,
    Fields,
    Message,
    MessageReader,
    take,
    take_reasoning,
    transcript,
)
from mindtrain.data.formats.document import LETTER, RecordError

EMPTY_TURN = "an empty user turn"
SEGMENT = "segment"  # This is the role of text that takes no template.
_USUAL_COLUMNS = Columns({})
_WHOLE_CHATS = ("text", "chat", "dialog", "dialogue", "transcript", "turns")
_ID = re.compile(r"(^|[\W_])(u?u?id|hash)($|' in a )")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    target_turns: list[int]  # These are the indices of the messages that are learned.


def is_conversation(fields: Fields) -> bool:
    """A corpus may have its text beside a question or a summary, and is no chat for that."""
    fields = {key: value for key, value in fields.items() if value is not None}
    if fields.keys().isdisjoint(REASONING):
        fields = {key: value for key, value in fields.items() if key not in ("content", "article")}
    guesses: set[str] = set()
    keys = _USUAL_COLUMNS.find(fields, guesses)
    if guesses and "text" in fields:
        return False
    return bool(keys["messages"] or keys["chosen"] or (keys["prompt"] and keys["response"]))


def read_conversation(fields: Fields) -> Conversation:
    return RecordReader(fields).conversation()


def read_pair(fields: Fields) -> tuple[Conversation, Conversation]:
    return RecordReader(fields).pair()


class RecordReader:
    """Reads one record. Each value is removed as it is used, so what is left can be named."""

    def __init__(self, fields: Fields, columns: Columns = _USUAL_COLUMNS) -> None:
        if isinstance(request := fields.get("input"), dict) and "messages" in request:
            fields = fields | request | {"input": None}  # This is OpenAI's layout for pairs.
        self._fields, self._reader = fields, MessageReader(columns.named)
        self.remarks = self._reader.remarks
        self._keys = columns.find(fields, self.remarks)
        self._left = {key: value for key, value in fields.items() if value not in (None, "", [])}

    def is_undesirable(self) -> bool:
        labels = [self._left.get(key) for key in self._keys["label"]]
        if "completions" in self._keys["response"]:  # Each step of the reply has a label.
            labels += cells.as_list(self._left.get("labels"), "labels")
        return any(cells.as_number(label) == 0 for label in labels if label is not None)

    def conversation(self) -> Conversation:
        """A preference pair gives its chosen side."""
        keys = self._keys
        if self._has("chosen") and self._has("rejected"):
            chosen, rejected = self.pair()
            self._reader.unused.append((repr(keys["rejected"][0]), rejected.messages))
            return chosen
        if not (keys["messages"] or keys["chosen"] or (keys["prompt"] and keys["response"])):
            return self._whole_conversation()
        has_history, is_whole = self._has("history"), self._has("messages")
        messages, first = self._context(), 0
        parts = [part for part in ("chosen", "response") if self._has(part)]
        for part in parts or ([] if is_whole else ["response"]):
            if is_whole and messages and messages[-1]["role"] == "assistant":
                break
            reply = self._reply(self._take_best(part), messages)
            if messages[-1:] != reply:
                # Turns that are given as a prompt are not learned.
                first, is_whole = 0 if has_history else len(messages), True
                messages = self._continued(messages, reply)
        return self._finish([self._with_reasoning(messages)], first)[0]

    def pair(self) -> tuple[Conversation, Conversation]:
        """Returns the chosen and the rejected side. Only what follows shared turns is learned."""
        context = self._context()
        chosen, rejected = self._take("chosen"), self._take("rejected")
        is_answered = bool(context) and context[-1]["role"] == "assistant"
        if chosen is None and not is_answered and self._has("response"):
            if self._keys["rejected"]:
                chosen = self._take_best("response")
            elif len(ranked := _ranked(self._take("response"), parse=True)) > 1:
                chosen, rejected, *worse = ranked
                self._reader.unused.append(("replies ranked third or lower", worse))
        has_chosen = is_answered or self._keys["chosen"] or self._keys["response"]
        if not (has_chosen and (rejected is not None or self._keys["rejected"])):
            raise refusal(self._fields, is_pair=True)
        if not context and isinstance(chosen, str) and isinstance(rejected, str):
            context, chosen, rejected = self._implicit_prompt(chosen, rejected)
        sides = [self._reply(chosen, context), self._reply(rejected, context)]
        if chosen is None and is_answered:
            # A text stands for the last reply, and messages for all since the user last spoke.
            asked = [i for i, message in enumerate(context, 1) if message["role"] == "user"]
            is_text = not self._reader.holds_messages(self._reader.unpacked(rejected))
            cut = -1 if is_text or not asked else asked[-1]
            context, sides[0] = context[:cut], context[cut:]
        elif context[-1:] == sides[0][-1:]:  # The record's turns end with the chosen reply.
            context = context[:-1]
        sides = [
            self._with_reasoning(self._continued(context, side), [f"{name}_{k}" for k in REASONING])
            for name, side in zip(("chosen", "rejected"), sides, strict=True)
        ]
        if chosen is not None and not any(message["role"] == "user" for message in sides[0]):
            raise refusal(self._fields, is_pair=True)
        differing = (i for i, (a, b) in enumerate(zip(*sides, strict=False)) if a != b)
        better, worse_side = self._finish(sides, next(differing, min(map(len, sides))))
        return better, worse_side

    def unused(self, example: Sequence[Conversation] = ()) -> dict[str, int]:
        """Returns the characters of text that `example` lacks, by where they stood."""
        left = [(f"{key!r:.40}", value) for key, value in self._left.items() if not _ID.search(key)]
        left += [(name, v) for name, v in self._reader.unused if v and not _ID.search(name)]
        if not left:
            return {}
        used = {text.strip() for text in cells.strings_in([side.messages for side in example])}
        sizes: dict[str, int] = {}
        for name, value in left:
            for text in cells.strings_in(value):
                if (
                    text.strip() not in used
                    and LETTER.search(text)
                    and cells.as_number(text) is None
                ):
                    sizes[name] = sizes.get(name, 0) + len(text)
        return sizes

    def _has(self, part: str) -> bool:
        return any(key in self._left for key in self._keys[part])

    def _take(self, part: str) -> Any:
        return take(self._left, self._keys[part])

    def _take_best(self, part: str) -> Any:
        if (key := next((key for key in self._keys[part] if key in self._left), None)) is None:
            return None
        if key == "completions" and self._left.pop("labels", None):  # They are one reply's steps.
            return cells.as_list(self._left.pop(key), key)
        best, *others = _ranked(self._left.pop(key), parse=key == "answers")
        self._reader.unused.append((f"{key!r} after its first reply", others))
        if isinstance(best, str) and self._left.keys() >= {"reflection", "corrected"}:
            return [best, self._left.pop("reflection"), self._left.pop("corrected")]
        return best

    def _whole_conversation(self) -> Conversation:
        """Reads a record that has no prompt: a transcript, or all its turns under one key."""
        if segments := self._left.pop("segments", None):
            items = [
                dict(s) if isinstance(s, dict) else {} for s in cells.as_list(segments, "segments")
            ]
            if not all(item.keys() >= {"text", "label"} for item in items):
                raise RecordError("broken", "each segment needs a text and a label. Repair it.")
            texts = [{"role": SEGMENT, "content": cells.as_text(item["text"])} for item in items]
            return Conversation(
                texts, None, [i for i, s in enumerate(items) if take_weight(s) != 0]
            )
        for key in (*self._keys["response"], *_WHOLE_CHATS):
            value = self._reader.unpacked(self._left.get(key))
            if self._reader.holds_messages(value) or transcript(value):
                messages = self._reader.read(self._left.pop(key))
                return self._finish([self._with_reasoning(messages)], 0)[0]
        raise refusal(self._fields, is_pair=False)

    def _context(self) -> list[Message]:
        reader, keys = self._reader, self._keys
        if self._has("messages") or not keys["prompt"]:
            return reader.read(self._take("messages"))
        messages = reader.read(self._take("history"))
        if (first := reader.unpacked(self._take("prompt"))) is None:
            return messages + [{"role": "user", "content": ""}] * self._lacks_other_prompt()
        if reader.holds_messages(first):
            return messages + reader.read(first)
        if (turns := transcript(first)) and turns[-1] == {"role": "assistant", "content": ""}:
            return messages + turns[:-1]
        parts = [first, *(self._left.pop(key) for key in keys["prompt"] if key in self._left)]
        with suppress(RecordError):
            if cells.is_strings(choices := cells.parsed(self._left.get("choices"), "choices")):
                parts.append(choices)
                del self._left["choices"]
        if not cells.is_strings(parts):
            turns = reader.read([{"role": "user", "content": part} for part in parts])
            parts = [turn["content"] for turn in turns]
        prompt = cells.as_text(list(dict.fromkeys(parts)))
        return [*messages, {"role": "user", "content": prompt}]

    def _lacks_other_prompt(self) -> bool:
        """An empty prompt is no fault where the reply's column holds the whole conversation."""
        key = next(
            (k for k in self._keys["chosen"] + self._keys["response"] if k in self._left), ""
        )
        turns = self._reader.unpacked(self._left.get(key))
        if self._reader.holds_messages(turns):
            return self._reader.read(turns)[0]["role"] == "assistant"
        return not (transcript(turns) or self._keys["messages"])

    def _reply(self, value: Any, context: list[Message]) -> list[Message]:
        """A reply may itself be a dialogue, so a transcript must begin with the prompt."""
        if (turns := transcript(value)) and (not context or context[0] in turns):
            return turns
        if isinstance(value, str) and any(
            transcript(self._fields[k]) for k in self._keys["prompt"]
        ):
            value = value.strip()
        return self._reader.said(value, "assistant")

    def _continued(self, context: list[Message], side: list[Message]) -> list[Message]:
        """Some files give the prompt, and repeat it at the start of the reply."""
        role = side[0]["role"] if side and context else "assistant"
        goes_on = role == "user" and context[-1]["role"] != "user" and side[0] not in context
        if role not in ("system", "user") or goes_on:
            return context + side
        self._reader.unused.append(("a prompt that differs from the conversation's own", context))
        return side

    def _implicit_prompt(self, chosen: str, rejected: str) -> tuple[list[Message], str, str]:
        """TRL lets two texts begin with their prompt. Any other text might be the real prompt."""
        if transcript(chosen) or self._reader.unpacked(chosen) != chosen or self.unused():
            return [], chosen, rejected
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071
        cut = len(re.sub(r"^[a-zA-Z0-9]*\s*", "", shared[::-1]))  # A word is not cut in two.
        self.remarks.add("The prompt is taken to be the words that both sides begin with")
        prompt = self._reader.said(chosen[:cut], "user") if cut else []
        return prompt, chosen[cut:], rejected[cut:]

    def _with_reasoning(self, messages: list[Message], keys: Sequence[str] = ()) -> list[Message]:
        """A column of reasoning belongs to the last reply, unless that has its own."""
        last = messages[-1] if messages else {}
        is_reply = last.get("role") == "assistant" and (last["content"] or "tool_calls" in last)
        if not is_reply or "reasoning_content" in last or "</think>" in last["content"]:
            return messages
        reasoning = take_reasoning(self._left, keys or self._keys["reasoning"])
        return [*messages[:-1], last | {"reasoning_content": reasoning}] if reasoning else messages

    def _finish(self, sides: list[list[Message]], first: int) -> list[Conversation]:
        """Adds what the record says of all its turns. Those before `first` are not learned."""
        system: list[Message] = []
        lacking = [all(message["role"] != "system" for message in side) for side in sides]
        if self._has("system") and any(lacking):
            system = self._reader.said(self._take("system"), "system")
        tools = self._take("tools") or next((m["tools"] for m in sides[0] if "tools" in m), None)
        if tools is not None:
            tools = [_tool(tool) for tool in cells.as_list(tools, "tools")] or None
            cells.as_json(tools, "tools")
        marks = {key: self._left.pop(key) for key in WEIGHTS.intersection(self._left)}
        conversations = []
        for side, lacks_system in zip(sides, lacking, strict=True):
            targets = [i for i in self._weighted(side, marks) if i >= first and _teaches(side[i])]
            if any(_is_empty_question(m) for m in side[: max(targets, default=0)]):
                raise RecordError(EMPTY_TURN, "a user's turn is empty.")
            if all(message["role"] == "assistant" for message in side):
                targets = []
            added = system if lacks_system else []
            conversations.append(
                Conversation(added + side, tools, [i + len(added) for i in targets])
            )
        return conversations

    def _weighted(self, messages: list[Message], marks: Fields) -> list[int]:
        """Returns the replies that the record's own marks allow: one for all, or a list of them."""
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        excluded = set()
        for key, value in marks.items():
            value = cells.parsed(value, key) if str(value).startswith("[") else value
            weights = value if isinstance(value, list) else [value] * len(replies)
            if len(weights) not in (len(replies), len(messages)):
                raise RecordError("broken", f"{key} needs one value for each message. Repair it.")
            turns = replies if len(weights) == len(replies) else range(len(messages))
            numbers = list(map(cells.as_number, weights))
            excluded |= {i for i, number in zip(turns, numbers, strict=True) if number == 0}
            if None in numbers:
                self._reader.unused.append((repr(key), value))
            elif not set(numbers) <= {0, 1}:
                self.remarks.add("A loss weight other than 0 counts as 1")
        return [i for i in replies if i not in excluded]


def _ranked(value: Any, parse: bool) -> list[Any]:
    """Returns the replies that one column holds, best first."""
    items = value
    if parse:
        with suppress(RecordError):
            items = cells.parsed(value, "")
    if not (isinstance(items, list) and items):
        return [value]
    if all(isinstance(item, dict) and item.keys() >= {"answer", "rank"} for item in items):
        items = sorted(items, key=lambda item: cells.as_number(item["rank"]) or 0)
        return [item["answer"] for item in items]
    return items if cells.is_strings(items) else [value]


def _tool(tool: Any) -> Any:
    """ms-swift writes each tool as JSON in a string."""
    return cells.parsed(tool, "a tool") if str(tool)[:1] == "{" and isinstance(tool, str) else tool


def _teaches(reply: Message) -> bool:
    has_text = reply["content"].strip() or reply.keys() & {"tool_calls", "reasoning_content"}
    return bool(has_text) and "unweighted" not in reply


def _is_empty_question(message: Message) -> bool:
    return message["role"] == "user" and not message["content"].strip()
