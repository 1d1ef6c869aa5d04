"""Conversations that are written as one text: `Human: ... Assistant: ...`."""

import re
from typing import Any

_RESULTS = ("function response", "tool response")
_ROLES = {"human": "user", **dict.fromkeys(_RESULTS, "tool")}
_NAMES = "|".join(("human", "user", "assistant", *_RESULTS))
_OPENING = re.compile(r"\s*(### ?)?(system|human|user):", re.I)
_LINE_MARKER = re.compile(rf"(?:\A|\n\n?)({_NAMES}):", re.I)
_HASH_MARKER = re.compile(rf"(?<!#)### ?({_NAMES}):", re.I)
_ANY_MARKER = re.compile(rf"(?:^|### ?)(?:{_NAMES}|system|ai|tool|observation):", re.I | re.M)
REPLY_MARKER = re.compile(r"\s*(?:### ?)?assistant:", re.I)


def transcript(text: Any, remarks: set[str] | None = None) -> list[dict[str, Any]]:
    """Splits a transcript into its turns. Any other value gives none."""
    if not (isinstance(text, str) and (opening := _OPENING.match(text))):
        return []
    text, remarks = text.replace("\r\n", "\n").strip(), set() if remarks is None else remarks
    markers = _own_markers(list((_HASH_MARKER if opening[1] else _LINE_MARKER).finditer(text)))
    has_blank_lines = any(m[0].startswith("\n\n") and _role(m) == "assistant" for m in markers)
    starts = [(_role(opening, 2), 0, text.index(":") + 1)]
    for marker, after in zip(markers, [*markers[1:], None], strict=False):
        role, is_loose = _role(marker), has_blank_lines and not marker[0].startswith("\n\n")
        # A turn may quote others, so a marker without its blank line must fit their order.
        fits = role != starts[-1][0] and (role != _role(after) if after else role == "assistant")
        if marker.start() and (fits or not is_loose):
            starts.append((role, marker.start(), marker.end()))
            if is_loose:
                remarks.add("A transcript is also split at a marker that follows no blank line")
    ends = [*(start for _, start, _ in starts[1:]), len(text)]
    turns = [
        {"role": role, "content": text[start:end].strip()}
        for (role, _, start), end in zip(starts, ends, strict=True)
    ]
    replies = [turn["content"] for turn in turns if turn["role"] == "assistant"]
    for reply in replies:
        remark_on_markers(reply, remarks)
    return turns if replies else []


def remark_on_markers(reply: str, remarks: set[str]) -> None:
    if _ANY_MARKER.search(reply):
        remarks.add("A reply in a transcript has a marker such as 'User:', which stays its text")


def _role(marker: re.Match[str], group: int = 1) -> str:
    return _ROLES.get(name := marker[group].lower(), name)


def _own_markers(markers: list[re.Match[str]]) -> list[re.Match[str]]:
    """A transcript spells each speaker in one way, so `user:` in a reply's YAML is not one."""
    asker = next((m[1] for m in markers if _role(m) == "user"), "Human")
    case = str.upper if asker.isupper() else str.lower if asker.islower() else str.title
    answerers = [m[1] for m in markers if _role(m) == "assistant"]
    answerer = [case("assistant")] if case("assistant") in answerers else answerers[:1]
    own = {asker, *answerer, *map(case, _RESULTS), *map(str.upper, _RESULTS)}
    return [marker for marker in markers if marker[1] in own]
