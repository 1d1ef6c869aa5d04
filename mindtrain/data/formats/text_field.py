"""Finding the text in a record."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from mindtrain.data.formats.document import Document, RecordError
from mindtrain.errors import did_you_mean

USUAL_FIELDS = (
    "text",
    "content",
    "raw_content",
    "body",
    "document",
    "article",
    "文本",
    "正文",
    "内容",
)
_LABEL = re.compile(
    r"(^|[\W_])(u?u?id|url|source|version|title|name|label|type|category|lang|language|date|split)$",
    re.IGNORECASE,
)
_LETTER = re.compile(r"[^\W\d_]")


def usual_field(keys: Iterable[str], named: str | None) -> str | None:
    """The key that is the named one or a usual one, whatever its case and padding."""
    keys = list(keys)
    if named in keys:
        return named
    for wanted in [named.strip().casefold()] if named else USUAL_FIELDS:
        alike = [key for key in keys if key.strip().casefold() == wanted]
        if wanted in alike or len(alike) == 1:
            return wanted if wanted in alike else alike[0]
    return None


def find_field(record: Mapping[str, Any], named: str | None) -> str:
    """Else the only key with words in it. Between several, nothing is guessed."""
    if (found := usual_field(record, named)) is not None:
        return found
    # With a list or a null beside it, the only string is more likely a label than the text.
    flat = all(isinstance(value, str | int | float) for value in record.values())
    wordy = [
        key
        for key, value in record.items()
        if flat
        and isinstance(value, str)
        and _LETTER.search(value)
        and not _LABEL.search(key.strip())
    ]
    if len(wordy) == 1 and not named:
        return wordy[0]
    keys = [key[:40] for key in list(record)[:8]]
    if not named and record.keys() & {"conversations", "messages", "instruction", "chosen"}:
        objective = "dpo" if "chosen" in record else "sft"
        raise RecordError(
            "textless",
            f"the record has no text (it has {', '.join(keys)}). Add --objective {objective}, or "
            "name the key that holds the text with --text-field.",
        )
    raise RecordError(
        "textless",
        f'the record has no key "{named or "text"}" (it has {", ".join(keys) or "none"}). Name the '
        f"one that holds the text with --text-field.{did_you_mean(named or 'text', keys)}",
    )


class TextField:
    """A file's first record settles the key, so one that lacks it later is an error."""

    def __init__(self, named: str | None) -> None:
        self._key, self._guessed = named, False

    def document(self, record: Any, line: int) -> Document:
        if not isinstance(record, dict):
            raise RecordError("broken", 'not a JSON object. Write each record as {"text": "..."}.')
        if self._guessed and (usual := usual_field(record, None)):
            raise RecordError(
                "mixed",
                f'this record has "{usual}", but those before it only "{self._key}". Name the key '
                "that holds the text with --text-field.",
            )
        key = self._key if self._key in record else find_field(record, self._key)
        assert key is not None
        text = "" if record[key] is None else record[key]
        if not isinstance(text, str):
            raise RecordError(
                "textless",
                f'"{key}" is not a string. Make it one, or name another key with --text-field.',
            )
        if self._key is None:
            self._key, self._guessed = key, usual_field(record, None) is None
        return Document(line, [whole_characters(text)], self._key)


def whole_characters(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            "broken",
            f"\\u{ord(text[error.start]):04x} is a lone surrogate, half of a character that was "
            "cut in two. Remove it or restore the other half.",
        ) from None
    return text
