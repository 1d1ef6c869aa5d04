"""Finding the text that a chat template left out."""

import json
import re
from collections.abc import Iterator

from mindtrain.data.chat.cells import strings_in
from mindtrain.data.chat.conversations import Conversation

_NAMES = {
    "system": "system prompts",
    "user": "user turns",
    "assistant": "replies",
    "tool": "tool results",
}
_REASONING = "reasoning (<think> blocks)"
_THINK_TAG = re.compile("</?think>")


def dropped_text(conversation: Conversation, rendered: str) -> dict[str, int]:
    """Returns how many characters of each kind `rendered` lacks.

    Each text claims one place in it, the longest first, so a kept text cannot hide a dropped one
    that it repeats or quotes. Of equal texts the later goes first, as templates drop earlier ones.
    """
    dropped: dict[str, int] = {}
    texts = [(name, text.strip()) for name, text in _texts(conversation)][::-1]
    for name, text in sorted(texts, key=lambda item: -len(item[1])):
        form = text if text in rendered else json.dumps(text, ensure_ascii=False)[1:-1]
        if form and form in rendered:
            rendered = rendered.replace(form, "\0", 1)
        elif text:
            kept = sum(
                len(line) for line in text.splitlines() if len(line) > 20 and line in rendered
            )
            dropped[name] = dropped.get(name, 0) + len(text) - kept
    return dropped


def _texts(conversation: Conversation) -> Iterator[tuple[str, str]]:
    for tool in conversation.tools or ():
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if isinstance(function, dict):
            for text in strings_in([function.get("name"), function.get("description")]):
                yield "tools", text
    for message in conversation.messages:
        content = message["content"]
        if message["role"] == "assistant" and "</think>" in content:
            reasoning, _, content = content.rpartition("</think>")
            yield from ((_REASONING, text) for text in _THINK_TAG.split(reasoning))
        if "reasoning_content" in message:
            yield _REASONING, message["reasoning_content"]
        yield _NAMES[message["role"]], content
        if "name" in message and message["role"] != "tool":
            yield "speakers' names", message["name"]
        for call in message.get("tool_calls", ()):
            yield from (("tool calls", text) for text in strings_in(call["function"]))
