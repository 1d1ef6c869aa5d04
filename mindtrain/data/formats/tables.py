"""CSV and TSV, as spreadsheets save them. The header's line and delimiter are found together.

Sniffers guess from the prose and change it: csv.Sniffer splits `id;text` at commas if a row says
`He said, "yes", twice`, and clevercsv takes the apostrophes of `'tis` and `boys'` for quotes.
"""

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.decoding import format_ending, read_lines
from mindtrain.data.formats.document import BadRecord, Document, Item, Record, RecordError, Title
from mindtrain.errors import DataError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # Text does not have it, so a table of one column is never split.
_HEAD_LINES = 30


class _Split(NamedTuple):
    """One of the first lines, split at one of the delimiters."""

    line: int
    delimiter: str
    cells: list[str]


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    table = _Table(path, config.encoding)
    header, key = table.find_header(config.text_field)
    column = header.cells.index(key)
    if header.line > 1:
        yield Title(header.line - 1)
    for row in table.rows(header, column):
        yield row if isinstance(row, BadRecord) else Document(row[0], [row[1][column]], key)


def read_records(
    path: Path, config: DataConfig, keys: Sequence[str], columns: Sequence[str]
) -> Iterator[Record | BadRecord]:
    table = _Table(path, config.encoding)
    rows = [{cell.strip().lower() for cell in split.cells} for split in table.headers()]
    # Where the header is optional, a row's cell could pass for one, so it must name two columns.
    named = [[k for k in keys if k in row] for row in rows if not columns or columns[-1] in row]
    if found := max(named, key=len, default=None):
        header, key = table.find_header(found[0])
    elif columns:
        fitting = [split.delimiter for split in table.splits if len(split.cells) == len(columns)]
        header, key = _Split(0, max(_DELIMITERS, key=fitting.count), list(columns)), columns[0]
    else:  # The caller refuses these records, and can then list their columns.
        table.check_head()
        if not table.splits:
            return
        header = min(table.splits, key=lambda s: (len(s.cells) < 2, s.line, -len(s.cells)))
        key = header.cells[0]
    # Of columns with one name the last is read, and the others can be named as unused.
    names = [
        f"{name} (column {n})" if name in header.cells[n:] else name
        for n, name in enumerate(header.cells, 1)
    ]
    for row in table.rows(header, header.cells.index(key)):
        if isinstance(row, BadRecord):
            yield row
        else:
            yield document.to_record(
                dict(itertools.zip_longest(names, row[1][: len(names)])), row[0]
            )


class _Table:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._rest = path, read_lines(path, encoding)
        self._head = list(_first_lines(self._rest))
        delimiters = "\t,;|" if format_ending(path) == ".tsv" else _DELIMITERS
        self.splits = [
            _Split(line, delimiter, next(csv.reader([text[:65536]], delimiter=delimiter)))
            for line, text in enumerate(self._head, 1)
            if isinstance(text, str) and text.strip()
            for delimiter in delimiters
        ]

    def check_head(self) -> None:
        for line, text in enumerate(self._head, 1):
            if isinstance(text, RecordError):
                raise DataError(f"{self._path}, line {line}: {text}")

    def headers(self) -> list[_Split]:
        """Returns the splits that stand where a header could."""
        return list(filter(self._has_only_titles_above, self.splits))

    def find_header(self, named: str | None) -> tuple[_Split, str]:
        """Returns the widest split of the first line that names the text column, and that name."""
        headers = [
            (split, key)
            for split in self.headers()
            if (key := document.usual_field(split.cells, named)) is not None
        ]
        if not headers:
            self.check_head()
            return self._find_unusual_header(named)
        first = min(headers, key=lambda found: (found[0].line, -len(found[0].cells)))
        # A title can be the single word "Text", with the real header below it.
        wider = (found for found in headers if self._heads_several_columns(found[0]))
        return next(wider, first) if len(first[0].cells) == 1 else first

    def _has_only_titles_above(self, header: _Split) -> bool:
        """If it has more, this is a row that happens to have a cell such as "article"."""
        filled = {
            split.line: sum(bool(cell.strip()) for cell in split.cells)
            for split in self.splits
            if split.delimiter == header.delimiter and split.line < header.line
        }
        if not filled:
            return True
        if any(cell.strip().isdecimal() for cell in header.cells):
            return False
        width, is_set_apart = len(header.cells), not filled.get(header.line - 1) and len(filled) < 4
        return is_set_apart or (header.line == 2 and width == 1) or max(filled.values()) < width

    def _heads_several_columns(self, header: _Split) -> bool:
        below = [s for s in self.splits if s.delimiter == header.delimiter and s.line > header.line]
        fitting = sum(len(split.cells) == len(header.cells) for split in below)
        is_prose = header.line != 2 and any(cell != cell.strip() for cell in header.cells)
        return len(header.cells) > 1 and not is_prose and 2 * fitting > len(below)

    def _find_unusual_header(self, named: str | None) -> tuple[_Split, str]:
        """Looks for a line of short names above a row that has words in only one column."""
        cells = {(split.line, split.delimiter): split.cells for split in self.splits}
        for split in self.splits[: 5 * len(_DELIMITERS)]:
            names, row = split.cells, cells.get((split.line + 1, split.delimiter), [])
            short_names = sum(0 < len(name) <= 40 for name in names)
            if len(names) == len(row) and short_names >= max(2, len(names) - 1):
                try:
                    return split, document.find_field(dict(zip(names, row, strict=True)), named)
                except RecordError as error:
                    raise DataError(f"{self._path}, line {split.line}: {error}") from None
        raise DataError(
            f"{self._path}, line 1: no header names a text column. Head that column "
            f"`{named or 'text'}`, or name it with --text-field."
        )

    def rows(self, header: _Split, column: int) -> Iterator[tuple[int, list[str]] | BadRecord]:
        """Yields the rows below the header, with their lines. Each must reach to `column`."""
        names, below = header.cells, self._head[header.line :]
        delimiter = header.delimiter if len(names) > 1 else _NO_DELIMITER
        line, size = header.line, 0

        def checked(text: str | RecordError) -> str:
            nonlocal line, size
            line += 1
            if isinstance(text, RecordError):
                raise text
            if (size := size + len(text)) > document.MAX_RECORD_CHARS:
                raise RecordError("unclosed", str(document.too_long()))
            return text

        csv.field_size_limit(max(csv.field_size_limit(), document.MAX_RECORD_CHARS))
        is_unquoted = delimiter == "\t" and _is_unquoted_tsv(below, len(names))
        reader = csv.reader(
            map(checked, itertools.chain(below, self._rest)),  # A map goes on after an error.
            delimiter=delimiter,
            skipinitialspace=len(names) > 1 and all(name.startswith(" ") for name in names[1:]),
            strict=True,
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        )
        while True:
            start, size = line + 1, 0
            try:
                if (row := next(reader, None)) is None:
                    return
                # Files that were joined end to end repeat their header.
                if any(cell.strip() for cell in row) and row != names:
                    _check_row(row, len(names), column, delimiter)
                    yield start, row
            except RecordError as error:
                yield error.at(start)
            except csv.Error as error:
                # An open quote swallows the rows after it, and they could not be counted.
                reason = "broken" if line == start else "unclosed"
                cure = "Put a cell that has quotes in quotes, and double those inside."
                yield BadRecord(start, reason, f"broken quoting ({error}). {cure}")


def _first_lines(lines: Iterator[str | RecordError]) -> Iterator[str | RecordError]:
    """Ends early after much text, since the line after an oversized one may be gigabytes away."""
    size = 0
    for text in itertools.islice(lines, _HEAD_LINES):
        yield text
        is_oversized = isinstance(text, RecordError) and text.reason == "oversized"
        if is_oversized or (size := size + len(str(text))) > document.MAX_RECORD_CHARS:
            return


def _check_row(row: list[str], width: int, column: int, delimiter: str) -> None:
    if len(row) <= column or any(cell.strip() for cell in row[width:]):
        raise RecordError(
            "broken",
            f"the row has {len(row)} cells and the header {width}. Put quotes round a cell that "
            f"has {delimiter!r} or a line break in it.",
        )
    text = row[column]
    holds_rows = delimiter == "\t" and 0 < (width - 1) * text.count("\n") == text.count("\t")
    if holds_rows and '"' not in text:
        problem = "a quote that opens here swallows the rows after it. Close it, or double it."
        raise RecordError("unclosed", problem)


def _is_unquoted_tsv(lines: list[str | RecordError], width: int) -> bool:
    """Much TSV is written with no quoting, and then a quote is only a quote."""
    rows = [text for text in lines if isinstance(text, str) and text.strip()]
    try:
        list(csv.reader(rows, delimiter="\t", strict=True))
    except csv.Error:
        return all(text.count("\t") == width - 1 for text in rows)
    return False
