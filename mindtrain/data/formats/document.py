"""What a reader yields, and how the text is found in a record."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindtrain.errors import did_you_mean
from mindtrain.tokenizer.base import split_into_pieces

MAX_RECORD_CHARS = 2**25
MAX_NESTING = 100
_USUAL_FIELDS = ("text", "content", "raw_content", "body", "document", "article")
_USUAL_CHINESE_FIELDS = ("文本", "正文", "内容")
_LABEL = re.compile(
    r"(^|[\W_])(u?u?id|url|source|version|title|name|label|type|category|lang|language|date|split)$",
    re.IGNORECASE,
)
LETTER = re.compile(r"[^\W\d_]")


class Document(NamedTuple):
    line: int
    chunks: Iterable[str]  # They may be lazy, so that a document can be larger than memory.
    field: str | None = None  # This is the key or column that held the text.

    def pieces(self) -> Iterator[str]:
        """Returns the text in pieces to tokenize, or none if it is all white space."""
        pieces = split_into_pieces(self.chunks)
        opening = []
        for piece in pieces:
            opening.append(piece)
            if not piece.isspace():
                return itertools.chain(opening, pieces)
        return iter(())


class Record(NamedTuple):
    """A whole record, for conversations and exams. Its keys are lower case; NaN is None."""

    line: int
    fields: dict[str, Any]


class Tokens(NamedTuple):
    """A stretch of a file that is tokenized already."""

    start: int
    ids: NDArray[np.integer]


class Title(NamedTuple):
    """The number of lines above a table's header."""

    lines: int


class BadRecord(NamedTuple):
    """A record that cannot be used. Skipped records are counted by their `reason`."""

    line: int
    reason: str
    message: str


Item = Document | Tokens | Title | BadRecord


class RecordError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def at(self, line: int) -> BadRecord:
        return BadRecord(line, self.reason, str(self))


def too_long() -> RecordError:
    return RecordError(
        "oversized",
        f"the record is longer than the limit of {MAX_RECORD_CHARS:,} characters. Split it, or "
        "save it as a .txt file, which may have any size.",
    )


def is_null(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column the keys of all the others, as nulls."""
    if isinstance(value, list) and value and all(_is_map_entry(item) for item in value):
        value = dict(value)
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if not is_null(item)}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _is_map_entry(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def to_record(value: Any, line: int, padded: bool = True) -> Record:
    """Unless the format is `padded`, a null inside a value is one that the user wrote."""
    if not isinstance(value, dict):
        raise RecordError("broken", "not a JSON object. Write each record as one.")
    fields: dict[str, Any] = {}
    for key, item in value.items():
        name = key.strip().lower()
        if is_null(item):
            fields.setdefault(name, None)
        else:
            fields[name] = without_nulls(item) if padded else item
    return Record(line, fields)


def valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RecordError(
            "broken",
            f"\\u{ord(text[error.start]):04x} is a lone surrogate, half of a character that was "
            "cut in two. Remove it or restore the other half.",
        ) from None
    return text


def usual_field(keys: Iterable[str], named: str | None) -> str | None:
    """Returns the named key or else a usual one, whatever its case and padding."""
    keys = list(keys)
    if named in keys:
        return named
    for wanted in [named.strip().casefold()] if named else _USUAL_FIELDS + _USUAL_CHINESE_FIELDS:
        alike = [key for key in keys if key.strip().casefold() == wanted]
        if wanted in alike or len(alike) == 1:
            return wanted if wanted in alike else alike[0]
    return None


def find_field(record: Mapping[str, Any], named: str | None) -> str:
    """Returns the usual key, or else the only one that holds words. It never picks from several."""
    if (found := usual_field(record, named)) is not None:
        return found
    # With a list or a null beside it, the only string is more likely a label than the text.
    if not named and all(isinstance(value, str | int | float) for value in record.values()):
        text_keys = [k for k, v in record.items() if isinstance(v, str) and LETTER.search(v)]
        if len(text_keys := [key for key in text_keys if not _LABEL.search(key.strip())]) == 1:
            return text_keys[0]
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
    """A file's first record settles the key, so a later one that lacks it is an error."""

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
        text = "" if is_null(record[key]) else record[key]
        if not isinstance(text, str):
            raise RecordError(
                "textless",
                f'"{key}" is not a string. Make it one, or name another key with --text-field.',
            )
        if self._key is None:
            self._key, self._guessed = key, usual_field(record, None) is None
        return Document(line, [valid_unicode(text)], self._key)
