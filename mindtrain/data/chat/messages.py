"""Turns in every tool's spelling, as the messages that chat templates take."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mindtrain.data.chat.cells import as_json, as_list, as_text, is_strings, parsed
from mindtrain.data.chat.loss_marks import Segment, masked_remark, take_segments, take_weight
from mindtrain.data.chat.transcripts import transcript
from mindtrain.data.formats.document import RecordError, is_null

# Two keys are ours: `unweighted` if it is not learned, and `segments` if only some of it is.
Message = dict[str, Any]
Fields = dict[str, Any]  # Its keys are in lower case.

REASONING = (
    *("reasoning_content", "reasoning", "thinking", "think", "thought", "thoughts", "rationale"),
    *("cot", "complex_cot", "chain_of_thought", "reasoning_trace", "reasoning_steps"),
)
_MODES = ("true", "false", "on", "off", "none", "low", "medium", "high")
_CALLS = ("tool_calls", "function_call", "tool_call", "tool_use")
_RESULTS = ("observation", "function_response", "tool_response", "tool_result")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "ai", *_CALLS), "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", *_RESULTS), "tool"),
}
_ASKED = ("human", "user", "instruction", "prompt", "question", "query", "input", "q")
_ANSWERED = ("assistant", "gpt", "bot", "output", "response", "answer", "a")
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA = re.compile("(input_|output_)?(image|audio|video|file)(_url)?")
_OPENS_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_OPENS_MESSAGES = re.compile(
    r"""\[\s*\{\s*["'](role|from|content)["']\s*:.*["'](role|from|content|value)["']\s*:""", re.S
)
_OPENS_JSON_LIST = re.compile(r'\s*\[\s*\{\s*"')
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)


def take(fields: Fields, keys: Iterable[str]) -> Any:
    """Removes and returns the value of the first of these keys that is there."""
    for key in keys:
        if key in fields:
            return fields.pop(key)
    return None


def take_reasoning(fields: Fields, keys: Iterable[str] = REASONING) -> str:
    """Some files have a mode under one of these names, which is no reasoning."""
    for key in keys:
        value = fields.get(key)
        if value and (
            is_strings(value) or (isinstance(value, str) and value.lower() not in _MODES)
        ):
            text = as_text(fields.pop(key))
            bare = text.strip().removeprefix("<think>").removesuffix("</think>")
            return text if bare == text.strip() else bare.strip()
    return ""


def _fields(item: Any) -> Fields:
    pairs = item.items() if isinstance(item, dict) else ()
    return {str(key).strip().lower(): value for key, value in pairs if not is_null(value)}


def _is_part(part: Any) -> bool:
    """Other JSON has a `type` and a `text` too, such as a form's fields or a page's blocks."""
    fields = _fields(part)
    if (kind := fields.get("type")) in _TEXT_PARTS:
        return isinstance(take(fields, ("text", "value", "content")), str)
    return kind in (*_CALLS, *_RESULTS, *REASONING) or bool(_MEDIA.fullmatch(str(kind)))


def _is_bare_text(part: Any) -> bool:
    return isinstance(part, dict) and part.keys() == {"text"} and isinstance(part["text"], str)


class MessageReader:
    """Reads the turns of one record, and keeps what the user should be told about them."""

    def __init__(self, columns: Mapping[str, str]) -> None:
        self.unused: list[tuple[str, Any]] = []  # These are values, each with where it stood.
        self.remarks: set[str] = set()
        self._role_keys = (columns.get("role", "role"), "role", "from", "speaker")
        self._content_keys = (columns.get("content", "content"), "content", "value", "text")
        named = {columns[role]: role for role in ("user", "assistant") if role in columns}
        self._roles = _ROLES | named if named else _ROLES
        self._asked = (columns.get("user", "user"), *_ASKED)
        self._answered = (columns.get("assistant", "assistant"), *_ANSWERED)

    def read(self, value: Any) -> list[Message]:
        """Reads a list of messages, of rounds or of texts in turn, or else a transcript."""
        if turns := transcript(value, self.remarks):
            return turns
        items = as_list(value, "the list of messages")
        inner = [self._structure(item) for item in items]  # Each may be JSON in its own string.
        if all(map(self.holds_messages, inner)):
            items = [m for item in inner for m in (item if isinstance(item, list) else [item])]
        if is_strings(items):
            roles = ("user", "assistant") * len(items)
            in_turn = [{"role": r, "content": t} for r, t in zip(roles, items, strict=False)]
            items = transcript("\n\n".join(items), self.remarks) or in_turn
        messages: list[Message] = []
        for item in items:
            if isinstance(item, list) and len(item) == 2:
                messages += self.said(item[0], "user") + self.said(item[1], "assistant")
            else:
                for turn in self._turns_in(item):
                    self._add(messages, turn)
        return messages

    def said(self, value: Any, role: str) -> list[Message]:
        """Reads a value that holds messages, or else is the content of one with this `role`."""
        value = self.unpacked(value)
        if isinstance(value, str):
            return [{"role": role, "content": as_text(value)}]
        return self.read(value if self.holds_messages(value) else {"role": role, "content": value})

    def unpacked(self, value: Any) -> Any:
        """Parses a string that is a JSON list of messages. Any other JSON is the user's text."""
        if isinstance(value, str) and _OPENS_JSON_LIST.match(value):
            items = self._structure(value)
            roles, contents = self._role_keys[:3], {*self._content_keys[:3], *_CALLS}
            keys = [_fields(item).keys() for item in items] if self.holds_messages(items) else []
            if any(k & roles and k & contents for k in keys):
                return items
        return value

    def from_cell(self, value: Any, key: str) -> Any:
        """A table has only strings, so a cell can also stand for one message, or for parts."""
        if (found := self._structure(value)) is value:
            return value
        items = found if isinstance(found, list) else [found]
        is_python = '"' not in value.partition(":")[0]
        if self.holds_messages(items):
            is_clear = is_python or found is items
        elif all(_is_part(part) or (is_python and _is_bare_text(part)) for part in items):
            is_clear = is_python
        else:
            return value
        if not is_clear:
            self.remarks.add(f"JSON in {key!r:.40} is read as a message or its parts, not as text")
        return found

    def _structure(self, value: Any) -> Any:
        """Parses a string that is an object or a list of them. Messages must not be broken."""
        if isinstance(value, str) and _OPENS_OBJECT.match(value):
            try:
                return parsed(value, "the list of messages")
            except RecordError:
                if _OPENS_MESSAGES.match(value):
                    raise
        return value

    def holds_messages(self, value: Any) -> bool:
        items = value if isinstance(value, list) else [value]
        return any(
            str(take(fields, self._role_keys)).strip().lower() in self._roles
            and not fields.keys().isdisjoint((*self._content_keys, *_CALLS))
            for fields in (_fields(item) for item in items if isinstance(item, dict))
        )

    def _turns_in(self, item: Any) -> list[Fields]:
        """An item is a message, a round such as {"human", "assistant"}, or a table of messages."""
        fields = _fields(item)
        role = next((fields[key] for key in self._role_keys if key in fields), None)
        if isinstance(role, list):
            columns = {key: column for key, column in fields.items() if isinstance(column, list)}
            if all(len(column) == len(role) for column in columns.values()):
                rows = ({key: c[i] for key, c in columns.items()} for i in range(len(role)))
                return [turn for row in rows for turn in self._turns_in(row)]
        elif role is None and not fields.keys().isdisjoint((*self._asked, *self._answered)):
            system = {"role": "system", "content": fields.pop("system", "")}
            asked = {"role": "user", "content": take(fields, self._asked)}
            answer = {"role": "assistant", "content": take(fields, self._answered)}
            turns = [asked] if answer["content"] is None else [asked, fields | answer]
            if answer["content"] is None:
                self._leave(fields, "a round")
            return [system, *turns] if system["content"] else turns
        elif str(role).strip().lower() in self._roles:
            # A null content is an empty one, unless the text may be under a key that we lack.
            others = fields.keys() - {*self._role_keys, "name", "tool_call_id"}
            is_bare = not any(isinstance(fields[key], str | list | dict) for key in others)
            if is_bare or not others.isdisjoint((*self._content_keys, *_CALLS, *REASONING)):
                return [fields]
        raise RecordError(
            "broken",
            "each message needs a role (system, user, assistant or tool) and its content, as "
            f"role and content or from and value. This one is {item!r:.80}. Name other keys and "
            "roles as in --columns role=who,content=says,user=customer,assistant=agent.",
        )

    def _add(self, messages: list[Message], fields: Fields) -> None:
        name = str(take(fields, self._role_keys)).strip().lower()
        role, content = self._roles[name], take(fields, self._content_keys)
        if role == "tool" and isinstance(content, str) and _are_texts(parts := _if_json(content)):
            content = parts
        if isinstance(content, str) and not fields and name not in _CALLS:  # Most are this plain.
            messages.append({"role": role, "content": as_text(content)})
            return
        message: Message = {"role": role, "content": "", "tool_calls": []}
        message["reasoning_content"] = take_reasoning(fields)
        segments = []
        if name in _CALLS:
            message["content"], content = _split_tagged_calls(content)
            message["tool_calls"] += self._calls(content)
        elif role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
            message["content"] = as_json(content, "a tool's result")
        elif isinstance(content, dict | list) and not is_strings(content):
            count = len(messages)
            segments = self._read_parts(as_list(content, "content"), message, messages)
            if len(messages) > count and not message["content"]:
                return
        else:
            message["content"] = as_text(content)
        for key in _CALLS:
            message["tool_calls"] += self._calls(fields.pop(key, None) or None)
        message |= {key: as_text(fields.pop(key, None)) for key in ("name", "tool_call_id")}
        message["tools"] = take(fields, ("tools", "functions"))
        remarks = self.remarks if role == "assistant" else set()
        details = take_segments(fields, message["content"])
        if any(text.strip() and not is_learned for text, is_learned in details):
            remarks.add(masked_remark("train_detail"))
        self._mark(message, take_weight(fields, remarks), details or segments)
        self._leave(fields, "a message")
        message = {key: value for key, value in message.items() if value or key == "content"}
        if not (name in _CALLS and messages and _join_call(messages[-1], message)):
            messages.append(message)

    def _leave(self, fields: Fields, place: str) -> None:
        self.unused += [(f"{key!r:.40} in {place}", value) for key, value in fields.items()]

    def _read_parts(
        self, parts: list[Any], message: Message, before: list[Message]
    ) -> list[Segment]:
        """Tool results inside a user's turn become turns of their own, at the end of `before`."""
        segments, remarks = [], self.remarks if message["role"] == "assistant" else None
        for part in parts:
            fields = {"text": part} if isinstance(part, str) else _fields(part)
            kind = fields.pop("type", "text" in fields and "text")
            value = take(fields, ("text", "value", "content", "thinking", "reasoning"))
            is_learned = take_weight(fields, remarks) != 0
            if kind in _CALLS:
                message["tool_calls"] += self._calls(fields if value is None else value)
                self._leave({} if value is None else fields, "a part")
                message["unweighted"] = message.get("unweighted") or not is_learned
            elif kind in _RESULTS and message["role"] != "tool":
                number = take(fields, ("tool_use_id", "tool_call_id"))
                self._add(before, {"role": "tool", "content": value, "tool_call_id": number})
            elif kind in (*_TEXT_PARTS, *_RESULTS, *REASONING) and (
                value is not None or not fields
            ):
                message["reasoning_content" if kind in REASONING else "content"] += as_text(value)
                segments.append((as_text(value), is_learned))
                fields.pop("signature", None)
                self._leave(fields, "a part")
            else:
                problem = f"a message's content is not text, but {part!r:.80}."
                raise RecordError("textless", f"{problem} Remove the record.")
        return segments

    def _mark(self, message: Message, weight: float | None, segments: list[Segment]) -> None:
        learned = {is_learned for text, is_learned in segments if text.strip()}
        if message["role"] != "assistant":
            if weight:
                self.remarks.add("Only the assistant's turns are learned, whatever others' marks")
        elif weight == 0 or (learned == {False} and not message["tool_calls"]):
            message["unweighted"] = True
        elif False in learned:
            reasoning = message["reasoning_content"]
            is_apart = all(text != reasoning for text, _ in segments)
            message["segments"] = [(reasoning, True), *segments] if is_apart else segments
        if weight is not None and weight not in (0, 1):
            self.remarks.add("A loss weight other than 0 counts as 1")

    def _calls(self, value: Any) -> list[Message]:
        calls = []
        for item in as_list(value, "a tool call"):
            call = _fields(parsed(item, "a tool call"))
            number = {"id": as_text(given)} if (given := call.pop("id", None)) else {}
            inner = call.pop("function", None)
            function = call if inner is None else _fields(parsed(inner, "a tool call"))
            if not isinstance(function.get("name"), str):
                raise RecordError("broken", "a tool call needs a name and arguments. Repair it.")
            arguments = take(function, ("arguments", "parameters", "args", "input", "kwargs")) or {}
            arguments = _if_json(arguments)  # A tool may also take plain text.
            as_json(arguments, "a tool call")
            if isinstance(arguments, dict) and any(map(is_null, arguments.values())):
                self.remarks.add("A tool's argument that the file gives as null is learned as null")
            name, rest = as_text(function.pop("name")), call | function
            self._leave({key: rest[key] for key in rest if key != "type"}, "a tool call")
            function = {"name": name, "arguments": arguments}
            calls.append(number | {"type": "function", "function": function})
        return calls


def _if_json(value: Any) -> Any:
    """Parses a string that holds an object or a list of them."""
    if isinstance(value, str) and (_OPENS_OBJECT.match(value) or value.strip() == "{}"):
        with suppress(RecordError):
            return parsed(value, "")
    return value


def _are_parts(content: Any) -> bool:
    """A tool's result may also be any JSON, such as hits that each have a text and a score."""
    parts = content if isinstance(content, list) else [content]
    if parts is content and len(parts) == 1 and _is_bare_text(parts[0]):
        return True
    return all(map(_is_part, parts)) and any(_fields(p).keys() & {"text", "value"} for p in parts)


def _are_texts(parts: Any) -> bool:
    """A string is more likely to be the tool's own JSON, so only this strict form is parts."""
    return isinstance(parts, list) and all(
        _fields(part).get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
        for part in parts
    )


def _split_tagged_calls(content: Any) -> tuple[str, Any]:
    """A turn of calls may have reasoning before them, and tags round them."""
    if not isinstance(content, str) or content.lstrip()[:1] in "[{":
        return "", content
    if calls := _TAGGED_CALL.findall(content):
        return as_text(_TAGGED_CALL.sub("", content).strip()), calls
    reasoning, tag, rest = content.rpartition("</think>")
    return as_text(reasoning + tag), rest


def _join_call(reply: Message, call: Message) -> bool:
    """Calls that are written as turns of their own belong to the reply before them."""
    is_learned = "unweighted" not in call
    if reply["role"] != "assistant" or call["content"] or "reasoning_content" in call:
        return False
    if not is_learned and "unweighted" not in reply:
        return False
    if is_learned and "tool_calls" not in reply and reply.pop("unweighted", False):
        reply["segments"] = [(reply.get("reasoning_content", ""), False), (reply["content"], False)]
    reply["tool_calls"] = reply.get("tool_calls", []) + call.get("tool_calls", [])
    return True
