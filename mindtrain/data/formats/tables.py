"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.archives import format_ending
from mindtrain.data.formats.document import (
    BadRecord,
    Document,
    Item,
    Record,
    RecordError,
    Title,
    whole_record,
)
from mindtrain.data.formats.lines import lines
from mindtrain.data.formats.text_field import find_field, usual_field
from mindtrain.errors import DataError

T = TypeVar("T")
_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # a delimiter that text does not have
_HEAD_LINES = 30
_Splits = list[tuple[int, str, list[str]]]  # each line by each delimiter


class _Header(NamedTuple):
    line: int
    delimiter: str
    spaced: bool  # a space follows each delimiter
    names: list[str]
    column: int


def read_table(path: Path, config: DataConfig) -> Iterator[Item]:
    source = lines(path, config.encoding)
    head = list(itertools.islice(source, _HEAD_LINES))
    header = _find_header(path, head, config.text_field)
    if header.line > 1:
        yield Title(header.line - 1)

    def text(row: list[str], line: int) -> Document:
        return Document(line, [_text_of(row, header)], header.names[header.column])

    yield from _read_rows(head, source, header, text)


def read_table_records(
    path: Path, config: DataConfig, keys: Sequence[str], columns: Sequence[str]
) -> Iterator[Record | BadRecord]:
    """The header names one of `keys`. Without one, the table has these `columns`, if any."""
    source = lines(path, config.encoding)
    head = list(itertools.islice(source, _HEAD_LINES))
    texts = [text for text in head if isinstance(text, str)]
    rows = [{cell.strip().lower() for cell in _cells(t, d)} for t in texts for d in _DELIMITERS]
    # Where a header is optional, a cell of a row could pass for one.
    cells = {cell for row in rows if not columns or columns[-1] in row for cell in row}
    if key := next((key for key in keys if key in cells), None):
        header = _find_header(path, head, key)
    elif columns:
        delimiter = max(
            _DELIMITERS, key=lambda d: sum(len(_cells(t, d)) == len(columns) for t in texts)
        )
        header = _Header(0, delimiter, False, list(columns), 0)
    else:
        _refuse_unreadable(path, head)
        raise DataError(f"{path}, line 1: no header names a column {' or '.join(keys)}. Add one.")

    def record(row: list[str], line: int) -> Record:
        _text_of(row, header)  # refuses a row of another width
        return whole_record(dict(zip(header.names, row, strict=False)), line)

    yield from _read_rows(head, source, header, record)


def _read_rows(
    head: list[str | RecordError],
    source: Iterator[str | RecordError],
    header: _Header,
    interpret: Callable[[list[str], int], T],
) -> Iterator[T | BadRecord]:
    csv.field_size_limit(max(csv.field_size_limit(), document.MAX_RECORD_CHARS))
    feed = _Feed(itertools.chain(head[header.line :], source), header.line)
    rows = csv.reader(
        feed,
        delimiter=header.delimiter,
        skipinitialspace=header.spaced,
        strict=True,
        quoting=_quoting(head, header),
    )
    while True:
        line, feed.size = feed.line + 1, 0
        try:
            if (row := next(rows, None)) is None:
                return
            # Files that were joined end to end repeat their header.
            if any(cell.strip() for cell in row) and row != header.names:
                yield interpret(row, line)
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
    text, tabs = row[header.column], len(header.names) - 1
    like_rows = 0 < tabs * text.count("\n") == text.count("\t")
    if header.delimiter == "\t" and like_rows and '"' not in text:
        raise RecordError(
            "unclosed",
            "a quote that opens here swallows the rows after it. Close it, or double it.",
        )
    return text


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
        and _has_only_titles_above(n, delimiter, cells, splits)
    ]
    if headers:
        first = max((h for h in headers if h.line == headers[0].line), key=lambda h: len(h.names))
        wider = (h for h in headers if len(h.names) > 1 and _has_rows_below(h, splits))
        # A title can be the single word "Text".
        return next(wider, first) if len(first.names) == 1 else first
    _refuse_unreadable(path, head)
    return _guess_header(path, splits, named)


def _refuse_unreadable(path: Path, head: list[str | RecordError]) -> None:
    for number, problem in enumerate(head, 1):
        if isinstance(problem, RecordError):
            raise DataError(f"{path}, line {number}: {problem}")


def _has_only_titles_above(line: int, delimiter: str, cells: list[str], splits: _Splits) -> bool:
    """Else this is a row that happens to have a cell such as "article"."""
    above = {
        n: sum(bool(cell.strip()) for cell in row)
        for n, d, row in splits
        if d == delimiter and n < line
    }
    if not above:
        return True
    if any(cell.strip().isdecimal() for cell in cells):
        return False
    set_apart = not above.get(line - 1) and len(above) <= 3
    return set_apart or (line == 2 and len(cells) == 1) or max(above.values()) < len(cells)


def _has_rows_below(header: _Header, splits: _Splits) -> bool:
    below = [row for n, d, row in splits if d == header.delimiter and n > header.line]
    widths = [len(row) == len(header.names) for row in below]
    plain = all(name == name.strip() for name in header.names) or header.line == 2
    return plain and 2 * sum(widths) > len(widths)


def _quoting(head: list[str | RecordError], header: _Header) -> Any:
    """Much TSV is written with no quoting, and then a quote is only a quote."""
    rows = [text for text in head[header.line :] if isinstance(text, str) and text.strip()]
    if header.delimiter == "\t" and all(text.count("\t") == len(header.names) - 1 for text in rows):
        try:
            list(csv.reader(rows, delimiter="\t", strict=True))
        except csv.Error:
            return csv.QUOTE_NONE
    return csv.QUOTE_MINIMAL


def _guess_header(path: Path, splits: _Splits, named: str | None) -> _Header:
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
