"""Parquet, a few rows at a time. A row's number stands in for a line."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.document import Item, Record, RecordError, TextField, find_field
from mindtrain.errors import DataError

_ROWS_PER_READ = 128


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    def text_column(schema: Any) -> list[str]:
        example = {column.name: _example_value(column.type) for column in schema}
        return [find_field(example, config.text_field)]

    field = None
    for number, row in _rows(path, text_column):
        ((column, text),) = row.items()
        field = field or TextField(column)
        try:
            if isinstance(text, str) and len(text) > document.MAX_RECORD_CHARS:
                raise document.too_long()
            yield field.document(row, number)
        except RecordError as error:
            yield error.at(number)


def read_records(path: Path, *_: object) -> Iterator[Record]:
    return (document.to_record(row, number) for number, row in _rows(path, lambda _: None))


def _rows(path: Path, columns: Callable[[Any], list[str] | None]) -> Iterator[tuple[int, Any]]:
    """`columns` picks from the schema what to read, and None means all."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            names = columns(file.schema_arrow)
            for batch in file.iter_batches(_ROWS_PER_READ, columns=names, use_threads=False):
                yield from enumerate(batch.to_pylist(), number + 1)
                number += len(batch)
    except RecordError as error:
        raise DataError(f"{path}: {error}") from None
    except (pa.ArrowException, OSError, ValueError, IndexError, KeyError) as error:
        raise DataError(
            f"{path}, row {number + 1}: not whole, uncompressed Parquet "
            f"({str(error).strip()[:200]}). Download or copy it again."
        ) from None


def _example_value(kind: Any) -> object:
    return [] if kind.num_fields else "words" if "string" in str(kind) else 0
