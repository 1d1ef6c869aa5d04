"""The documents in a file, whatever its format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.archives import DAMAGE, describe_damage, format_ending
from mindtrain.data.formats.document import BadRecord, Document, Item, Record, whole_record
from mindtrain.data.formats.hdf5 import read_hdf5
from mindtrain.data.formats.json_records import read_json, read_json_values
from mindtrain.data.formats.parquet import read_parquet, read_parquet_records
from mindtrain.data.formats.plain import read_text
from mindtrain.data.formats.tables import read_table, read_table_records
from mindtrain.errors import DataError

T = TypeVar("T")

READERS: dict[str, Callable[[Path, DataConfig], Iterator[Item]]] = {
    ".txt": read_text,
    ".md": read_text,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".h5": read_hdf5,
    ".hdf5": read_hdf5,
}
RECORD_ENDINGS = [e for e, read in READERS.items() if read in (read_json, read_table, read_parquet)]
_SKIPPABLE = ("broken", "textless", "oversized")


def is_supported(path: Path) -> bool:
    return format_ending(path) in READERS


def holds_tokens(path: Path) -> bool:
    return READERS[format_ending(path)] is read_hdf5


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    """A bad record is an error, unless the user has chosen to skip those."""

    def items() -> Iterator[Item]:
        yield from READERS[format_ending(path)](path, config)

    for item in _naming_damage(path, items()):
        if isinstance(item, Document) and not isinstance(item.chunks, list):
            item = item._replace(chunks=_naming_damage(path, item.chunks))
        if isinstance(item, BadRecord):
            stop_or_skip(path, item, config)
        yield item


def read_records(
    path: Path, config: DataConfig, keys: Sequence[str], columns: Sequence[str] = ()
) -> Iterator[Record | BadRecord]:
    """A table's header names one of `keys`; one without a header has these `columns`."""

    def items() -> Iterator[Record | BadRecord]:
        reader = READERS[format_ending(path)]
        if reader is read_json:
            yield from read_json_values(path, config, whole_record, whole_record)
        elif reader is read_table:
            yield from read_table_records(path, config, keys, columns)
        elif reader is read_parquet:
            yield from read_parquet_records(path)
        else:
            raise DataError(f"{path} has no records. Give one of {', '.join(RECORD_ENDINGS)}.")

    for item in _naming_damage(path, items()):
        if isinstance(item, BadRecord):
            stop_or_skip(path, item, config)
        yield item


def stop_or_skip(path: Path, record: BadRecord, config: DataConfig) -> None:
    skippable = record.reason in _SKIPPABLE
    if not (skippable and config.skip_bad_records):
        offer = " --skip-bad-records leaves such records out." * skippable
        raise DataError(f"{path}, line {record.line}: {record.message}{offer}")


def _naming_damage(path: Path, items: Iterable[T]) -> Iterator[T]:
    try:
        yield from items
    except DAMAGE as error:
        raise DataError(describe_damage(path, error)) from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error


def reading_options(path: Path, config: DataConfig) -> list[object]:
    """All that decides a file's tokens besides its bytes and the tokenizer. Part of cache keys."""
    options = (
        config.text_field,
        config.encoding,
        config.skip_bad_records,
        config.parse_control_tokens,
    )
    return [format_ending(path), *options]
