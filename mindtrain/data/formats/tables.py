"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mindtrain.data.archives import format_ending
from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.document import Document, Item, RecordError, Title
from mindtrain.data.formats.lines import lines
from mindtrain.data.formats.text_field import find_field, usual_field
from mindtrain.errors import DataError

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not have
_HEAD_LINES = 30


class _Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # a space follows each delimiter
    names: list[str]
    column: int


def read_table(path: Path, config: DataConfig) -> Iterator[Item]:
    csv.field_size_limit(max(csv.field_size_limit(), document.MAX_RECORD_CHARS))
    source = lines(path, config.encoding)
    head = list(itertools.islice(source, _HEAD_LINES))
    header = _find_header(path, head, config.text_field)
    if header.line > 1:
        yield Title(header.line - 1)
    feed = _Feed(itertools.chain(head[header.line :], source), header.line)
    rows = csv.reader(feed, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        line, feed.size = feed.line + 1, 0
        try:
            if (row := next(rows, None)) is None:
                return
            # Files that were joined end to end repeat their header.
            if any(cell.strip() for cell in row) and row != header.names:
                yield Document(line, [_text_of(row, header)], header.names[header.column])
        except RecordError as error:
            yield error.at(line)
        except csv.Error as error:
            # An open quote swallows the rows after it, and they could not be counted.
            reason = "broken" if feed.line == line else "unclosed"
            cure = "Put a cell that has quotes in quotes, and double those inside."
            yield RecordError(reason, f"broken quoting ({error}). {cure}").at(line)


class _Feed:
    """Lines for the csv module. Unlike a generator, it goes on after raising."""

    def __init__(self, source: Iterator[str | RecordError], line: int) -> None:
        self._source, self.line, self.size = source, line, 0

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        text = next(self._source)
        self.line += 1
        if isinstance(text, RecordError):
            raise text
        self.size += len(text)
        if self.size > document.MAX_RECORD_CHARS:
            raise RecordError("unclosed", str(document.too_long()))
        return text


def _text_of(row: list[str], header: _Header) -> str:
    if len(row) <= header.column or any(cell.strip() for cell in row[len(header.names) :]):
        raise RecordError(
            "broken",
            f"the row has {len(row)} cells and the header {len(header.names)}. Put quotes round "
            f"a cell that has {header.delimiter!r} or a line break in it.",
        )
    return row[header.column]


def _find_header(path: Path, head: list[str | RecordError], named: str | None) -> _Header:
    """The widest line that names the text column; a title may stand above it."""
    order = "\t" + _DELIMITERS if format_ending(path) == ".tsv" else _DELIMITERS
    readable = [
        (n, text) for n, text in enumerate(head, 1) if isinstance(text, str) and text.strip()
    ]
    splits = [(n, d, _cells(text, d)) for n, text in readable for d in order]
    headers = [
        _header(n, delimiter, cells, cells.index(key))
        for n, delimiter, cells in splits
        if (key := usual_field(cells, named)) is not None
        and (n == 1 or not any(cell.strip().isdecimal() for cell in cells))
    ]
    # A title can be the single word "Text", and a data cell can be too.
    if headers and (len(headers[0].names) > 1 or len({h.line for h in headers}) == 1):
        return max((h for h in headers if h.line == headers[0].line), key=lambda h: len(h.names))
    if headers:
        return max(headers, key=lambda header: len(header.names))
    for number, problem in enumerate(head, 1):
        if isinstance(problem, RecordError):
            raise DataError(f"{path}, line {number}: {problem}")
    return _guess_header(path, splits, named)


def _guess_header(
    path: Path, splits: list[tuple[int, str, list[str]]], named: str | None
) -> _Header:
    """With no usual name: two lines of one width, with words in one column of the second."""
    by_place = {(number, delimiter): cells for number, delimiter, cells in splits}
    for number, delimiter, names in splits[: 5 * len(_DELIMITERS)]:
        row = by_place.get((number + 1, delimiter), [])
        if len(names) == len(row) > 1 and sum(0 < len(name) <= 40 for name in names) >= max(
            2, len(names) - 1
        ):
            try:
                key = find_field(dict(zip(names, row, strict=True)), named)
                return _header(number, delimiter, names, names.index(key))
            except RecordError as error:
                raise DataError(f"{path}, line {number}: {error}") from None
    raise DataError(
        f"{path}, line 1: no header names a text column. Head that column `{named or 'text'}`, "
        "or name it with --text-field."
    )


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line[:65536]], delimiter=delimiter), [])
    except csv.Error:
        return []


def _header(line: int, delimiter: str, names: list[str], column: int) -> _Header:
    spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    return _Header(line, delimiter if len(names) > 1 else _ONE_COLUMN, spaced, names, column)
