"""Parquet, a few rows at a time. A row's number stands in for a line."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.arrow import row_decoder
from mindtrain.data.formats.document import Item, Record, RecordError, TextField, find_field
from mindtrain.errors import DataError

_ROWS_PER_READ = 128


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    number = 0
    with _open(path, lambda: f"{path}, row {number + 1}") as file:
        example = {column.name: _example_value(column.type) for column in file.schema_arrow}
        column = find_field(example, config.text_field)
        field = TextField(column)
        batches = file.iter_batches(_ROWS_PER_READ, columns=[column], use_threads=False)
        texts = (text for batch in batches for text in batch.column(0).to_pylist())
        for number, text in enumerate(texts, 1):
            try:
                if isinstance(text, str) and len(text) > document.MAX_RECORD_CHARS:
                    raise document.too_long()
                yield field.document({column: text}, number)
            except RecordError as error:
                yield error.at(number)


def read_records(path: Path, *_: object) -> Iterator[Record]:
    with _open(path, lambda: str(path)) as file:
        rows = (row for batch in file.iter_batches(_ROWS_PER_READ) for row in batch.to_pylist())
        for number, row in enumerate(map(row_decoder(file.schema_arrow, unpad=True), rows), 1):
            yield document.to_record(row, number, padded=False)


@contextmanager
def _open(path: Path, place: Callable[[], str]) -> Iterator[Any]:
    """`place` says how far the reading had come when it failed."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except RecordError as error:
        raise DataError(f"{path}: {error}") from None
    except (pa.ArrowException, OSError, ValueError, LookupError, RecursionError) as error:
        raise DataError(
            f"{place()}: not a valid Parquet file ({str(error).strip()[:200]}). Unpack it if it "
            "is an archive, or else download or copy it again."
        ) from None


def _example_value(kind: Any) -> object:
    return [] if kind.num_fields else "words" if "string" in str(kind) else 0
