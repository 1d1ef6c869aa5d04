"""Turning every layout of record into a conversation, or a chosen and a rejected one."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mindtrain.data.chat import cells
from mindtrain.data.chat.columns import Columns, refusal
from mindtrain.data.chat.loss_marks import (
    RECORD_MARKS,
    masked_remark,
    record_weights,
    take_weight,
    unread_remark,
)
from mindtrain.data.chat.messages import (
    REASONING,
    Fields,
    Message,
    MessageReader,
    take,
    take_reasoning,
)
from mindtrain.data.chat.transcripts import REPLY_MARKER, remark_on_markers, transcript
from mindtrain.data.formats.document import RecordError

EMPTY_TURN = "an empty user turn"
SEGMENT = "segment"  # This is the role of text that takes no template.
_USUAL_COLUMNS = Columns({})
_WHOLE_CHATS = ("text", "chat", "dialog", "dialogue", "transcript", "turns")
_SIDES_REASONING = [f"{side}_{key}" for side in ("chosen", "rejected") for key in REASONING]
_ID = re.compile(r"(^|[\W_])(u?u?id|hash)($|' in a )")
_METADATA = re.compile(
    r"[\W_](source|origin|dataset|subset|split|domain|category|topic|task|type|tags?|label|model"
    r"|lang|language|license|url|date|time|timestamp|at|version|name|meta|metadata)'$"
)
_OPENS_LIST = re.compile(r"""\[\s*[{'"]|\{'""")
_OPENS_PYTHON_MESSAGES = re.compile(r"\[\{'(role|from|content)':")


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


class RecordReader:
    """Reads one record. Each value is removed as it is used, so what is left can be named."""

    def __init__(
        self, fields: Fields, columns: Columns = _USUAL_COLUMNS, is_table: bool = False
    ) -> None:
        if isinstance(request := fields.get("input"), dict) and "messages" in request:
            fields = fields | request | {"input": None}  # This is OpenAI's layout for pairs.
        self._fields, self._reader = fields, MessageReader(columns.named)
        self.remarks = self._reader.remarks
        self._keys = columns.find(fields, self.remarks)
        self._left = {key: value for key, value in fields.items() if value not in (None, "", [])}
        self._is_prompt_named, self._replies_have_markers = "prompt" in columns.named, False
        for key in (*self._keys["system"], *self._keys["history"], *self._keys["tools"]):
            if not fields.get(key) or cells.as_flag(fields[key]) is False:  # There is none.
                self._left.pop(key, None)
        self._list_like: dict[str, str] = {}  # These strings may be text, or may stand for a list.
        self._read_cells(is_table)

    def _read_cells(self, is_table: bool) -> None:
        """Gives a table's cells the values that JSON would have, where that is clear."""
        reasoning = (*self._keys["reasoning"], *_SIDES_REASONING)
        parts = ("prompt", "response", "chosen", "rejected", "system")
        for key in {*reasoning, *(key for part in parts for key in self._keys[part])}:
            if not isinstance(text := self._left.get(key), str):
                continue
            if is_table and key in reasoning:
                steps = cells.parsed_or_text(text)
                self._left[key] = steps if cells.is_strings(steps) else text
            elif is_table:
                self._left[key] = self._reader.from_cell(text, key)
            opening = _OPENS_LIST if is_table else _OPENS_PYTHON_MESSAGES
            if self._left[key] is text and opening.match(text) and text.endswith(("]", "}")):
                self._list_like[key] = text

    def is_undesirable(self) -> bool:
        labels = [self._left.get(key) for key in self._keys["label"]]
        if "completions" in self._keys["response"]:  # Each step of the reply has a label.
            labels += cells.as_list(self._left.get("labels"), "labels")
        return any(cells.as_flag(label) is False for label in labels)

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
        chosen, rejected = self._take_best("chosen"), self._take_best("rejected")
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
        used |= {"", "[]", "{}"}
        sizes: dict[str, int] = {}
        for name, value in left:
            for text in cells.strings_in(value):
                is_score = not isinstance(value, list) and cells.as_number(text) is not None
                if text.strip() not in used and not is_score:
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
        value = self._left.pop(key)
        spans = cells.parsed_or_text(value) if key == "answers" else value
        if isinstance(spans, dict) and cells.is_strings(spans.get("text")):  # This is SQuAD's.
            value = spans["text"] or ""
        best, *others = _ranked(value, parse=key == "answers")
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
            texts = [{"role": SEGMENT, "content": cells.as_text(s.pop("text"))} for s in items]
            learned = [
                i
                for i, item in enumerate(items)
                if cells.as_number(item.pop("label")) != 0 and take_weight(item) != 0
            ]
            self._reader.unused += [("a segment's other keys", item) for item in items]
            return Conversation(texts, None, learned)
        for key in (*self._keys["response"], *_WHOLE_CHATS):
            value = cells.parsed_or_text(self._left.get(key))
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
            empty = {"role": "user", "content": ""}
            return [*messages, empty] if self._lacks_other_prompt() else messages
        if reader.holds_messages(first):
            return messages + reader.read(first)
        if turns := self._transcribed_prompt(first):
            return messages + turns
        parts = [first, *(self._left.pop(key) for key in keys["prompt"] if key in self._left)]
        # This is axolotl's multiple choice. Another answer may be a letter, whose order we lack.
        if keys["response"] in (["solution"], ["explanation"]) and not self._is_prompt_named:
            choices = cells.parsed_or_text(self._left.get("choices"))
            if cells.is_strings(choices) and self._left.pop("choices", None):
                parts += ["\n".join(f'- "{choice}"' for choice in choices)]
        if not cells.is_strings(parts):
            turns = reader.read([{"role": "user", "content": part} for part in parts])
            parts = [turn["content"] for turn in turns]
        prompt = cells.as_text(list(dict.fromkeys(parts)))
        return [*messages, {"role": "user", "content": prompt}]

    def _transcribed_prompt(self, prompt: Any) -> list[Message]:
        """A prompt may quote a dialogue. It is split only if the reply is marked as a turn."""
        if not isinstance(prompt, str):
            return []
        empty, reply = [{"role": "assistant", "content": ""}], self._peek_reply()
        marker = REPLY_MARKER.match(reply) if isinstance(reply, str) else None
        if marker and transcript(prompt)[-1:] != empty:
            prompt += ("\n\n" if "\n\n" in prompt else "\n") + marker[0].strip()
        if (turns := transcript(prompt))[-1:] != empty:
            if turns:
                self.remarks.add(
                    "A prompt is a transcript with no open reply, so it stays one turn"
                )
            return []
        self._replies_have_markers = True
        return transcript(prompt, self.remarks)[:-1]

    def _peek_reply(self) -> Any:
        keys = self._keys["chosen"] + self._keys["response"]
        return next((self._left[key] for key in keys if key in self._left), None)

    def _lacks_other_prompt(self) -> bool:
        """An empty prompt is no fault where the reply's column holds the whole conversation."""
        turns = self._reader.unpacked(self._peek_reply())
        if self._reader.holds_messages(turns):
            return self._reader.read(turns)[0]["role"] == "assistant"
        return not (transcript(turns) or self._keys["messages"])

    def _reply(self, value: Any, context: list[Message]) -> list[Message]:
        """A reply may itself be a dialogue, so a transcript must begin with the prompt."""
        if (turns := transcript(value)) and (not context or context[0] in turns):
            return transcript(value, self.remarks)
        if isinstance(value, str) and self._replies_have_markers:
            value = (
                value[found.end() :] if (found := REPLY_MARKER.match(value)) else value
            ).strip()
            remark_on_markers(value, self.remarks)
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
        has_other_text = not all(map(_METADATA.search, self.unused()))
        if transcript(chosen) or self._reader.unpacked(chosen) != chosen or has_other_text:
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
        marks = {key: self._left.pop(key) for key in RECORD_MARKS.intersection(self._left)}
        for key, text in self._list_like.items():
            if any(text in message["content"] for side in (*sides, system) for message in side):
                self.remarks.add(f"What looks like a list or a dict in {key!r:.40} stays text")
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
        roles = [message["role"] for message in messages]
        allowed = [i for i, role in enumerate(roles) if role == "assistant"]
        for key, value in marks.items():
            if (weights := record_weights(key, value, roles)) is None:
                self._reader.unused.append((repr(key), value))
                self.remarks.add(unread_remark(key))
                continue
            allowed = [i for i in allowed if weights[i]]
            if 0 in weights.values():
                self.remarks.add(masked_remark(key))
            if not set(weights.values()) <= {0, 1}:
                self.remarks.add("A loss weight other than 0 counts as 1")
        return allowed


def _ranked(value: Any, parse: bool) -> list[Any]:
    """Returns the replies that one column holds, best first."""
    items = cells.parsed_or_text(value) if parse else value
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
