"""Turns in every tool's spelling, as the messages that chat templates take."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mindtrain.data.chat.cells import as_json, as_list, as_text, is_strings, parsed
from mindtrain.data.chat.loss_marks import Segment, take_segments, take_weight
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
_OPENS_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_OPENS_MESSAGES = re.compile(
    r"""\[\s*\{\s*["'](role|from|content)["']\s*:.*["'](role|from|content|value)["']\s*:""", re.S
)
_OPENS_TRANSCRIPT = re.compile(r"\s*(### ?)?(?:system|human|user):", re.I)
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


def transcript(text: Any) -> list[Message]:
    """Splits `Human: ... Assistant: ...` into its turns. Any other value gives none."""
    if not (isinstance(text, str) and (opening := _OPENS_TRANSCRIPT.match(text))):
        return []
    text = text.replace("\r\n", "\n")
    # Only the transcript's own separator starts a turn, as a reply may quote the others.
    gap = "### ?" if opening[1] else "\n\n" if "\n\nassistant:" in text.lower() else "\n"
    asker = "human" if "human:" in opening[0].lower() else "human|user"
    _, *pieces = re.split(
        rf"(?i)(?:^(?:### ?)?system|(?:^|{gap})({asker}|assistant)):", text.strip()
    )
    turns = [
        {"role": _ROLES[(name or "system").lower()], "content": content.strip()}
        for name, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return turns if any(turn["role"] == "assistant" for turn in turns) else []


def _fields(item: Any) -> Fields:
    pairs = item.items() if isinstance(item, dict) else ()
    return {str(key).strip().lower(): value for key, value in pairs if not is_null(value)}


def _is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    is_typed = part.get("type") in (*_TEXT_PARTS, *_RESULTS)
    return (is_typed and bool(part.keys() & {"text", "value"})) or part.keys() == {"text"}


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
        if turns := transcript(value):
            return turns
        items: list[Any] = []
        for item in as_list(value, "the list of messages"):
            inner = self.unpacked(item)  # Each message may be JSON in a string of its own.
            items += [item] if inner is item else inner
        if is_strings(items):
            roles = ("user", "assistant") * len(items)
            in_turn = [{"role": r, "content": t} for r, t in zip(roles, items, strict=False)]
            items = transcript("\n\n".join(items)) or in_turn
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
        """Parses a string that is messages or parts of text. Any other JSON is the user's text."""
        if isinstance(value, str) and _OPENS_OBJECT.match(value):
            try:
                items = as_list(value, "the list of messages")
            except RecordError:
                if _OPENS_MESSAGES.match(value):
                    raise
                return value
            if self.holds_messages(items) or all(_is_text_part(p) and "type" in p for p in items):
                return items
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
        if role == "tool" and _are_parts(parts := _if_json(content)):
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
        self._mark(
            message, take_weight(fields), take_segments(fields, message["content"]) or segments
        )
        self.unused += [(f"{key!r:.40} in a message", value) for key, value in fields.items()]
        message = {key: value for key, value in message.items() if value or key == "content"}
        if not (name in _CALLS and messages and _join_call(messages[-1], message)):
            messages.append(message)

    def _read_parts(
        self, parts: list[Any], message: Message, before: list[Message]
    ) -> list[Segment]:
        """Tool results inside a user's turn become turns of their own, at the end of `before`."""
        segments = []
        for part in parts:
            fields = {"text": part} if isinstance(part, str) else _fields(part)
            kind, is_learned = (
                fields.pop("type", "text" in fields and "text"),
                take_weight(fields) != 0,
            )
            value = take(fields, ("text", "value", "content", "thinking", "reasoning"))
            if kind in _CALLS:
                message["tool_calls"] += self._calls(fields if value is None else value)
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
                self.unused += [(f"{key!r:.40} in a part", rest) for key, rest in fields.items()]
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
            message["segments"] = [(reasoning, True)] * is_apart + segments
        if weight is not None and weight not in (0, 1):
            self.remarks.add("A loss weight other than 0 counts as 1")

    def _calls(self, value: Any) -> list[Message]:
        calls = []
        for item in as_list(value, "a tool call"):
            call = _fields(parsed(item, "a tool call"))
            function = _fields(parsed(call.get("function", call), "a tool call"))
            if not isinstance(function.get("name"), str):
                raise RecordError("broken", "a tool call needs a name and arguments. Repair it.")
            arguments = take(function, ("arguments", "parameters", "args", "input")) or {}
            arguments = _if_json(arguments)  # A tool may also take plain text.
            as_json(arguments, "a tool call")
            if isinstance(arguments, dict) and any(map(is_null, arguments.values())):
                self.remarks.add("A tool's argument that the file gives as null is learned as null")
            number = {"id": as_text(call["id"])} if call.get("id") else {}
            function = {"name": as_text(function["name"]), "arguments": arguments}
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
    return any(_is_text_part(part) and (parts is content or "type" in part) for part in parts)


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
