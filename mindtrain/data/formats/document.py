"""What a reader yields."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindtrain.tokenizer.pieces import split_into_pieces

MAX_RECORD_CHARS = 2**25
MAX_NESTING = 100


class Document(NamedTuple):
    line: int
    chunks: Iterable[str]  # lazy, so that a document may be larger than memory
    field: str | None = None  # where in its record the text was

    def pieces(self) -> Iterator[str]:
        """The text in pieces to tokenize; none if it is all white space."""
        pieces = split_into_pieces(self.chunks)
        opening = []
        for piece in pieces:
            opening.append(piece)
            if not piece.isspace():
                return itertools.chain(opening, pieces)
        return iter(())


class Record(NamedTuple):
    """A whole record, for conversations and exams."""

    line: int
    fields: dict[str, Any]  # with keys in lower case, and without the nulls


def whole_record(value: Any, line: int) -> Record:
    if not isinstance(value, dict):
        raise RecordError("broken", "not a JSON object. Write each record as one.")
    return Record(line, {k.strip().lower(): v for k, v in value.items() if v is not None})


class Tokens(NamedTuple):
    """A stretch of a file that is tokenized already."""

    start: int
    ids: NDArray[np.integer]


class Title(NamedTuple):
    """Lines above a table's header."""

    lines: int


class BadRecord(NamedTuple):
    """One that the reader can get past, if the user allows it."""

    line: int
    reason: str  # a word for the count of what was skipped
    message: str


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


Item = Document | Tokens | Title | BadRecord
