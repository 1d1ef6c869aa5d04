"""The reader of each file ending, and the checks that all readers share."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import (
    arrow,
    flat_tokens,
    hdf5,
    json_records,
    parquet,
    plain,
    tables,
    wikiextractor,
)
from mindtrain.data.formats.decoding import ARCHIVE_ERRORS, archive_error, format_ending
from mindtrain.data.formats.document import BadRecord, Document, Item, Record
from mindtrain.errors import DataError


class Reader(NamedTuple):
    """A format that has `records`, which takes the arguments of `read_records`, can hold chats."""

    documents: Callable[[Path, DataConfig], Iterator[Item]]
    records: Callable[..., Iterator[Record | BadRecord]] | None = None
    holds_tokens: bool = False


READERS = {
    **dict.fromkeys((".txt", ".md"), Reader(plain.read_documents)),
    **dict.fromkeys(
        (".jsonl", ".ndjson", ".json"),
        Reader(json_records.read_documents, json_records.read_records),
    ),
    **dict.fromkeys((".csv", ".tsv"), Reader(tables.read_documents, tables.read_records)),
    ".parquet": Reader(parquet.read_documents, parquet.read_records),
    ".arrow": Reader(arrow.read_documents, arrow.read_records),
    **dict.fromkeys((".h5", ".hdf5"), Reader(hdf5.read_documents, holds_tokens=True)),
    ".bin": Reader(flat_tokens.read_documents, holds_tokens=True),
    "": Reader(wikiextractor.read_documents),
}
ENDINGS = (*filter(None, READERS), ".zip")  # A zip is unpacked when the files are found.
_METADATA_FILE = re.compile(r"readme\.md|dataset_(infos?|dict)\.json|cache-\w+\.arrow")
# Shards that were cached without this may hold a named encoding that was misread as UTF-8.
_DECODING_VERSION = 2
_SKIPPABLE = ("broken", "textless", "oversized")


def is_supported(path: Path) -> bool:
    """Judges by the name alone, so that the file need not be here."""
    ending = format_ending(path)
    return ending in ENDINGS if ending else bool(wikiextractor.FILE_NAME.fullmatch(path.name))


def is_zip(path: Path) -> bool:
    return format_ending(path) == ".zip"


def is_metadata_file(path: Path) -> bool:
    """A data set keeps its description and past results in files that could pass for data."""
    return bool(_METADATA_FILE.fullmatch(path.name.lower()))


def holds_records(path: Path) -> bool:
    reader = READERS.get(format_ending(path))
    return reader is not None and reader.records is not None


def is_table(path: Path) -> bool:
    """All its values are strings, also those that stand for lists."""
    return format_ending(path) in (".csv", ".tsv")


def holds_tokens(path: Path) -> bool:
    return READERS[format_ending(path)].holds_tokens


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    """A bad record is an error, unless the user has chosen to skip those."""

    def lazy_chunks(chunks: Iterable[str]) -> Iterator[str]:
        with _explaining_read_errors(path):
            yield from chunks

    with _explaining_read_errors(path):
        for item in READERS[format_ending(path)].documents(path, config):
            if isinstance(item, Document) and not isinstance(item.chunks, list):
                item = item._replace(chunks=lazy_chunks(item.chunks))
            if isinstance(item, BadRecord):
                stop_or_skip(path, item, config)
            yield item


def read_records(
    path: Path, config: DataConfig, keys: Sequence[str], columns: Sequence[str] = ()
) -> Iterator[Record | BadRecord]:
    """A table's header names one of `keys`, and a table without a header has these `columns`."""
    if (records := READERS[format_ending(path)].records) is None:
        endings = [ending for ending, reader in READERS.items() if reader.records]
        raise DataError(f"{path} has no records. Give one of {', '.join(endings)}.")
    with _explaining_read_errors(path):
        for item in records(path, config, keys, columns):
            if isinstance(item, BadRecord):
                stop_or_skip(path, item, config)
            yield item


def stop_or_skip(path: Path, record: BadRecord, config: DataConfig) -> None:
    skippable = record.reason in _SKIPPABLE
    if not (skippable and config.skip_bad_records):
        offer = " --skip-bad-records leaves such records out." if skippable else ""
        raise DataError(f"{path}, line {record.line}: {record.message}{offer}")


def reading_options(path: Path, config: DataConfig) -> list[object]:
    """Returns all that decides a file's tokens besides its bytes and the tokenizer."""
    encoding = config.encoding and [config.encoding, _DECODING_VERSION]
    switches = (config.skip_bad_records, config.parse_control_tokens)
    dtype = [config.token_dtype] if format_ending(path) == ".bin" else []
    return [format_ending(path), config.text_field, encoding, *switches, *dtype]


@contextmanager
def _explaining_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except ARCHIVE_ERRORS as error:
        raise archive_error(path, error) from None
    except OSError as error:
        if error.errno is None:  # bz2 has no error class of its own.
            raise archive_error(path, error) from None
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
