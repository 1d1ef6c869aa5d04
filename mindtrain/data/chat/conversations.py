"""Turning every shape of record into the messages that chat templates take."""

import json
import re
from typing import Any, NamedTuple

from mindtrain.data.formats.document import RecordError, valid_unicode

Message = dict[str, Any]
Fields = dict[str, Any]  # Its keys are in lower case.

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "function_response"), "tool"),
}
_TURNS = ("conversations", "messages", "conversation")
_PROMPTS = ("instruction", "prompt", "question", "query", "input", "context")
_REPLIES = ("output", "response", "completion", "answer")
_MESSAGES_AS_JSON = re.compile(
    r'\[\s*\{\s*"(role|from|content)"\s*:.*"(role|from|content|value)"\s*:', re.S
)
_REASONING = ("reasoning_content", "reasoning", "thinking")
KEYS = (*_TURNS, "chosen", *_PROMPTS)  # Every conversation has one of these.


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    target_turns: list[int]  # These are the indices of the messages that are learned.


def is_conversation(fields: Fields) -> bool:
    answered = any(key in fields for key in _PROMPTS) and any(key in fields for key in _REPLIES)
    return answered or any(key in fields for key in (*_TURNS, "chosen"))


def is_undesirable(fields: Fields) -> bool:
    labels = (str(fields.get(key)).strip().lower() for key in ("label", "kto_tag"))
    return any(label in ("false", "0") for label in labels)


def read_conversation(fields: Fields) -> Conversation:
    """A preference pair gives its chosen side."""
    if "chosen" in fields:
        return read_pair(fields)[0]
    if not is_conversation(fields):
        raise _missing_keys_error(fields, "messages, conversations, or a prompt and a response")
    messages, reply = _context(fields), next((fields[k] for k in _REPLIES if k in fields), None)
    if reply is None or (messages and messages[-1]["role"] == "assistant"):
        return _conversation(fields, messages, 0)
    # Turns that are given as a prompt are not learned.
    first = 0 if "history" in fields else len(messages)
    return _conversation(fields, messages + _turns(reply, "assistant"), first)


def read_pair(fields: Fields) -> tuple[Conversation, Conversation]:
    """Returns the chosen and the rejected side. Only what follows their shared turns is learned."""
    if "chosen" not in fields or "rejected" not in fields:
        raise _missing_keys_error(fields, "chosen and rejected")
    context = _context(fields)
    sides = [_turns(fields[key], "assistant") for key in ("chosen", "rejected")]
    if context[-1:] == sides[0][-1:]:  # The record's turns end with the chosen reply.
        context = context[:-1]
    # Some files give the prompt, and repeat it on each side.
    repeated = all(side and side[0]["role"] in ("system", "user") for side in sides)
    chosen, rejected = (side if repeated else context + side for side in sides)
    if not any(message["role"] == "user" for message in chosen):
        raise RecordError("broken", 'the pair has no prompt. Add one under "prompt".')
    differing = (i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
    shared = next(differing, min(len(chosen), len(rejected)))
    return _conversation(fields, chosen, shared), _conversation(fields, rejected, shared)


def _missing_keys_error(fields: Fields, wanted: str) -> RecordError:
    keys = ", ".join(key[:40] for key in list(fields)[:8]) or "none"
    return RecordError(
        "textless", f"the record needs {wanted}, and its keys are {keys}. Check --objective."
    )


def _context(fields: Fields) -> list[Message]:
    if key := next((key for key in _TURNS if key in fields), None):
        return _turns(fields[key], None)
    messages = []
    for exchange in _as_list(fields.get("history") or [], "history"):
        if not (isinstance(exchange, list) and len(exchange) == 2):
            raise RecordError("broken", "history must be a list of [prompt, response]. Repair it.")
        messages += _turns(exchange[0], "user") + _turns(exchange[1], "assistant")
    parts = [fields[key] for key in _PROMPTS if fields.get(key, "") != ""]
    if parts and _holds_messages(parts[0]):
        return messages + _turns(parts[0], None)
    prompt = "\n".join(dict.fromkeys(map(_text, parts)))
    return messages + ([{"role": "user", "content": prompt}] if prompt.strip() else [])


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list | dict) or bool(_MESSAGES_AS_JSON.match(str(value)))


def _turns(value: Any, role: str | None) -> list[Message]:
    """A bare text becomes one message with this `role`."""
    if role is None or _holds_messages(value):
        return list(map(_message, _as_list(value, "the list of messages")))
    return [{"role": role, "content": _text(value)}]


def _message(item: Any) -> Message:
    fields = {str(k).strip().lower(): v for k, v in item.items()} if isinstance(item, dict) else {}
    name = str(fields.get("role") or fields.get("from")).strip().lower()
    has_content = fields.keys() & {"content", "value", "tool_calls", "function_call"}
    if name not in _ROLES or not has_content:
        raise RecordError(
            "broken",
            "each message needs a role (system, user, assistant or tool) and its content, as "
            f"role and content or from and value. This one is {item!r:.80}.",
        )
    content = fields.get("value") if fields.get("content") is None else fields["content"]
    if _ROLES[name] == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    message = {"role": _ROLES[name], "content": _text(content)}
    calls = fields.get("tool_calls") or fields.get("function_call")
    if name == "function_call":
        calls, message["content"] = message["content"], ""
    extras = {
        "reasoning_content": _text(next(filter(None, map(fields.get, _REASONING)), None)),
        "tool_calls": calls and [_call(call) for call in _as_list(calls, "a tool call")],
        **{key: _text(fields.get(key)) for key in ("name", "tool_call_id")},
        "tools": fields.get("tools") or fields.get("functions"),
        "unweighted": fields.get("weight") == 0,
    }
    return message | {key: value for key, value in extras.items() if value}


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise RecordError("broken", "a tool call needs a name and arguments. Repair it.")
    function = {"name": function["name"], "arguments": function.get("arguments", {})}
    number = {"id": _text(call["id"])} if call.get("id") else {}
    return number | {"type": "function", "function": function}


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(p, dict) and "text" in p for p in value):
        return "".join(_text(part["text"]) for part in value)
    if isinstance(value, list | dict):
        raise RecordError("textless", "a message's content is not text. Remove the record.")
    return "" if value is None else valid_unicode(str(value))


def _as_list(value: Any, name: str) -> list[Any]:
    """Lists often come as JSON inside a string."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
        valid_unicode(json.dumps(value, ensure_ascii=False))
    except (ValueError, TypeError, RecursionError):
        raise RecordError("broken", f"{name} is not valid JSON. Repair it.") from None
    return value if isinstance(value, list) else [] if value is None else [value]


def _conversation(fields: Fields, messages: list[Message], first: int) -> Conversation:
    system = _text(fields.get("system") or fields.get("system_prompt"))
    is_asked = any(message["role"] != "assistant" for message in messages)
    if system and not any(m["role"] == "system" for m in messages):
        messages, first = [{"role": "system", "content": system}, *messages], first + 1
    in_messages = next((message["tools"] for message in messages if "tools" in message), None)
    tools = fields.get("tools") or fields.get("functions") or in_messages
    target_turns = [
        index
        for index, message in enumerate(messages)
        if is_asked
        and index >= first
        and message["role"] == "assistant"
        and "unweighted" not in message
        and (message["content"].strip() or message.keys() & {"tool_calls", "reasoning_content"})
    ]
    return Conversation(
        messages, (_as_list(tools, "tools") or None) if tools else None, target_turns
    )
