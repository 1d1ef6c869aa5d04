"""Parquet, a few rows at a time. A row's number stands in for a line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.document import Item, Record, RecordError, whole_record
from mindtrain.data.formats.text_field import TextField, find_field
from mindtrain.errors import DataError

_ROWS = 128


def read_parquet(path: Path, config: DataConfig) -> Iterator[Item]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = 0
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            words = {column.name: _example_of(column.type) for column in file.schema_arrow}
            column = find_field(words, config.text_field)
            field = TextField(column)
            for batch in file.iter_batches(_ROWS, columns=[column], use_threads=False):
                for text in batch.column(0).to_pylist():
                    number += 1
                    try:
                        if isinstance(text, str) and len(text) > document.MAX_RECORD_CHARS:
                            raise document.too_long()
                        yield field.document({column: text}, number)
                    except RecordError as error:
                        yield error.at(number)
    except RecordError as error:
        raise DataError(f"{path}: {error}") from None
    except (pa.ArrowException, OSError, ValueError, IndexError, KeyError) as error:
        raise DataError(f"{path}, row {number + 1}: {_not_parquet(error)}") from None


def read_parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(_ROWS) for row in batch.to_pylist())
            yield from (whole_record(row, number) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path}: {_not_parquet(error)}") from None


def _not_parquet(error: Exception) -> str:
    return (
        f"not whole, uncompressed Parquet ({str(error).strip()[:200]}). Download or copy it again."
    )


def _example_of(kind: Any) -> object:
    """Enough of a value for finding the text column."""
    return [] if kind.num_fields else "words" if "string" in str(kind) else 0
