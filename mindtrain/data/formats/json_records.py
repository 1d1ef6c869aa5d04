"""JSON Lines, and JSON arrays of any size. The content decides which, as endings get mixed up.

Arrays go through the standard decoder one item at a time, because ijson, rapidjson, msgspec and
jiter all refuse a raw tab in a string, and cannot name a record's line or limit its size.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import decoding, document
from mindtrain.data.formats.decoding import DOS_END_OF_FILE, open_text, read_chunks, read_lines
from mindtrain.data.formats.document import MAX_NESTING, BadRecord, Document, Record, RecordError
from mindtrain.errors import DataError

T = TypeVar("T")
Convert = Callable[[Any, int], T]  # It takes a value and its line.

_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string is not ambiguous.
_SPACE = re.compile(rf"[\s\ufeff{DOS_END_OF_FILE}]*")
# This matches the start of an array of records or strings, bare or as an object's first value.
_ARRAY = re.compile(
    r'\s*(?:\{\s*"(?:data|rows|records|items|train)"\s*:\s*)?\[(?=\s*(?:[{"\]]|$))', re.I
)
_INDENTED_OBJECT = re.compile(r"\s*\{[ \t]*\n")
_LONGEST_LITERAL = 32  # An error this near the end of the buffer may go away with more text.


def read_documents(path: Path, config: DataConfig) -> Iterator[Document | BadRecord]:
    field = document.TextField(config.text_field)

    def in_array(value: Any, line: int) -> Document:
        if isinstance(value, str):
            return Document(line, [document.valid_unicode(value)])
        return field.document(value, line)

    return _read(path, config, field.document, in_array)


def read_records(path: Path, config: DataConfig, *_: object) -> Iterator[Record | BadRecord]:
    to_record = functools.partial(document.to_record, padded=False)
    return _read(path, config, to_record, to_record)


def _read(
    path: Path, config: DataConfig, on_line: Convert[T], in_array: Convert[T]
) -> Iterator[T | BadRecord]:
    with open_text(path, config.encoding) as stream:
        head = stream.read(4096)
        array = _ARRAY.match(head)
        is_wrapped = array and "{" in array[0]
        if is_wrapped and decoding.format_ending(path) != ".json":
            head += stream.readline(document.MAX_RECORD_CHARS) + stream.read(4096)
    if is_wrapped:  # It may be the list of a record, with more records after it.
        with suppress(ValueError, RecursionError):
            first, end = _DECODER.raw_decode(head, head.index("{"))
            if document.usual_field(first, config.text_field) or head[end:].strip():
                array = None
    if array or _INDENTED_OBJECT.match(head):
        return _read_values(path, config, array[0] if array else "", in_array)
    return _read_lines(path, config, on_line)


def _read_lines(path: Path, config: DataConfig, convert: Convert[T]) -> Iterator[T | BadRecord]:
    for number, line in enumerate(read_lines(path, config.encoding), 1):
        try:
            if isinstance(line, RecordError):
                raise line
            if line := line.strip():
                yield convert(_parse_line(line), number)
        except RecordError as error:
            yield error.at(number)


def _parse_line(line: str) -> Any:
    try:
        return check_nesting(_DECODER.decode(line))
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except ValueError:
        cause = "a number is too long"
    except RecursionError:
        raise _too_deep() from None
    raise RecordError(
        "broken",
        f"broken JSON ({cause}). Each line must be one whole object, such as "
        '{"text": "..."}: repair or remove this one.',
    )


def check_nesting(value: Any) -> Any:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return value
        level = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    raise _too_deep()


def _too_deep() -> RecordError:
    return RecordError(
        "oversized", f"the nesting is deeper than the limit of {MAX_NESTING}. Flatten the record."
    )


def _read_values(
    path: Path, config: DataConfig, opening: str, convert: Convert[T]
) -> Iterator[T | BadRecord]:
    """Reads an array's items or, with no `opening`, objects that follow each other."""
    scanner = _Scanner(path, config.encoding)
    for character in "".join(opening.split()):
        scanner.expect(character)
    while scanner.peek() != ("]" if opening else ""):
        line, value = scanner.line, scanner.value()
        try:
            yield convert(check_nesting(value), line)
        except RecordError as error:
            yield error.at(line)
        if opening and scanner.peek() != "]":
            scanner.expect(",")
    if opening:
        scanner.expect("]")
    if "{" in opening:
        while scanner.peek() == ",":  # Keys beside the array only describe it.
            for separator in ",:":
                scanner.expect(separator)
                scanner.peek()
                scanner.value()
        scanner.expect("}")
    if scanner.peek():
        raise scanner.error("there is more after the end of the array")


class _Scanner:
    """Reads JSON values from a stream, one at a time. It cannot get past a broken one."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.line = 1
        self._path, self._chunks = path, read_chunks(path, encoding)
        self._text, self._position = "", 0

    def peek(self) -> str:
        """Returns the next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def expect(self, character: str) -> None:
        if (found := self.peek()) != character:
            raise self.error(f"expected {character!r}" if found else "the file is cut off")
        self._advance(self._position + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                at_end = error.pos > len(self._text) - _LONGEST_LITERAL
                may_be_cut = at_end or error.msg.startswith("Unterminated")
                if not (may_be_cut and self._read_more()):
                    self._advance(error.pos)
                    cut = " (is the file cut off?)" if may_be_cut else ""
                    raise self.error(error.msg.removesuffix(" at") + cut) from None
            except (ValueError, RecursionError):
                cause = f"a number is too long, or nesting is past {MAX_NESTING}"
                raise self.error(cause) from None
            else:
                self._check_length(end - self._position)
                if end < len(self._text) or not self._read_more():  # A number may go on.
                    self._advance(end)
                    return value

    def error(self, cause: str) -> DataError:
        return DataError(
            f"{self._path}, line {self.line}: broken JSON: {cause}. Repair the file here."
        )

    def _check_length(self, length: int) -> None:
        if length > document.MAX_RECORD_CHARS:
            raise DataError(f"{self._path}, line {self.line}: {document.too_long()}")

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is pending, so that a long record is parsed only a few times."""
        pending = len(self._text) - self._position
        self._check_length(pending)
        wanted = min(pending, document.MAX_RECORD_CHARS - pending)
        if chunks := list(itertools.islice(self._chunks, 1 + wanted // decoding.CHUNK_CHARS)):
            self._text, self._position = "".join([self._text[self._position :], *chunks]), 0
        return bool(chunks)
