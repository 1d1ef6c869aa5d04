"""JSON Lines, and JSON arrays of any size. Content decides which, as endings get mixed up."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.decoding import DOS_END_OF_FILE, open_text
from mindtrain.data.formats.document import MAX_NESTING, BadRecord, Document, Item, RecordError
from mindtrain.data.formats.lines import chunks, lines
from mindtrain.data.formats.text_field import TextField, usual_field, whole_characters
from mindtrain.errors import DataError

T = TypeVar("T")
Interpret = Callable[[Any, int], T]  # from a value and its line

_DECODER = json.JSONDecoder(strict=False)  # a raw tab in a string is not ambiguous
_SPACE = re.compile(rf"[\s\ufeff{DOS_END_OF_FILE}]*")
# An array, bare or as an object's first value, whose first item is a record or a string.
_ARRAY = re.compile(
    r'\s*(?:\{\s*"(?:data|rows|records|items|train)"\s*:\s*)?\[(?=\s*(?:[{"\]]|$))', re.I
)
_SPREAD_OBJECT = re.compile(r"\s*\{[ \t]*\n")
_LONGEST_LITERAL = 32  # an error this near the end of the buffer may be only a cut


def read_json(path: Path, config: DataConfig) -> Iterator[Item]:
    field = TextField(config.text_field)

    def in_array(value: Any, line: int) -> Document:
        is_text = isinstance(value, str)
        return Document(line, [whole_characters(value)]) if is_text else field.document(value, line)

    return read_json_values(path, config, field.document, in_array)


def read_json_values(
    path: Path, config: DataConfig, on_line: Interpret[T], in_array: Interpret[T]
) -> Iterator[T | BadRecord]:
    with open_text(path, config.encoding) as stream:
        head = stream.read(4096)
    array = _ARRAY.match(head)
    if array and "{" in array[0]:  # or is it a record's own list, with more records after it?
        with suppress(ValueError, RecursionError):
            first, end = _DECODER.raw_decode(head, head.index("{"))
            array = None if usual_field(first, config.text_field) or head[end:].strip() else array
    if array or _SPREAD_OBJECT.match(head):
        return _read_values(path, config, array[0] if array else "", in_array)
    return _read_lines(path, config, on_line)


def _read_lines(path: Path, config: DataConfig, interpret: Interpret[T]) -> Iterator[T | BadRecord]:
    for number, line in enumerate(lines(path, config.encoding), 1):
        try:
            if isinstance(line, RecordError):
                raise line
            if line := line.strip():
                yield interpret(_parse_line(line), number)
        except RecordError as error:
            yield error.at(number)


def _parse_line(line: str) -> Any:
    try:
        return _shallow(_DECODER.decode(line))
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


def _shallow(value: Any) -> Any:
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
    path: Path, config: DataConfig, opening: str, interpret: Interpret[T]
) -> Iterator[T | BadRecord]:
    """An array's items or, with no `opening`, objects that follow each other."""
    scanner = _Scanner(path, config.encoding)
    for character in "".join(opening.split()):
        scanner.expect(character)
    while scanner.peek() != ("]" if opening else ""):
        line, value = scanner.line, scanner.value()
        try:
            yield interpret(_shallow(value), line)
        except RecordError as error:
            yield error.at(line)
        if opening and scanner.peek() != "]":
            scanner.expect(",")
    if opening:
        scanner.expect("]")
    if "{" in opening:
        while scanner.peek() == ",":  # keys beside the array describe it
            for separator in ",:":
                scanner.expect(separator)
                scanner.peek()
                scanner.value()
        scanner.expect("}")
    if scanner.peek():
        raise scanner.error("there is more after the end of the array")


class _Scanner:
    """JSON values from a stream, holding one at a time. It cannot get past a broken one."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.line = 1
        self._path, self._chunks = path, chunks(path, encoding)
        self._text, self._position = "", 0

    def peek(self) -> str:
        """The next character that is not white space; empty at the end."""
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
                    cut = " (is the file cut off?)" * may_be_cut
                    raise self.error(error.msg.removesuffix(" at") + cut) from None
            except (ValueError, RecursionError):
                raise self.error(
                    f"a number is too long, or nesting is past {MAX_NESTING}"
                ) from None
            else:
                if end - self._position > document.MAX_RECORD_CHARS:
                    raise self._too_long()
                if end < len(self._text) or not self._read_more():  # a number may go on
                    self._advance(end)
                    return value

    def error(self, cause: str) -> DataError:
        return DataError(
            f"{self._path}, line {self.line}: broken JSON: {cause}. Repair the file here."
        )

    def _too_long(self) -> DataError:
        return DataError(f"{self._path}, line {self.line}: {document.too_long()}")

    def _advance(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is pending, so that a long record is parsed only a few times."""
        pending, parts, size = len(self._text) - self._position, [], 0
        if pending > document.MAX_RECORD_CHARS:
            raise self._too_long()
        for chunk in self._chunks:
            parts.append(chunk)
            if (size := size + len(chunk)) >= min(pending, document.MAX_RECORD_CHARS - pending):
                break
        if parts:
            self._text, self._position = "".join([self._text[self._position :], *parts]), 0
        return bool(parts)
