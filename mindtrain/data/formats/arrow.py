"""Arrow files, as `save_to_disk` writes them, a batch at a time. A row stands in for a line."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from mindtrain.data.config import DataConfig
from mindtrain.data.formats import document
from mindtrain.data.formats.document import BadRecord, Item, Record, RecordError, TextField
from mindtrain.errors import DataError

_ROWS_PER_READ = 128
_JSON_TYPE = b"arrow.json"  # `datasets` stores values of mixed shapes as strings of this type.


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    field = TextField(config.text_field)
    for number, row in enumerate(_rows(path, unpad=False), 1):
        try:
            item = field.document(row, number)
            if sum(map(len, item.chunks)) > document.MAX_RECORD_CHARS:
                raise document.too_long()
            yield item
        except RecordError as error:
            yield error.at(number)


def read_records(path: Path, *_: object) -> Iterator[Record | BadRecord]:
    for number, row in enumerate(_rows(path, unpad=True), 1):
        try:
            yield document.to_record(row, number, padded=False)
        except RecordError as error:
            yield error.at(number)


def _rows(path: Path, unpad: bool) -> Iterator[dict[str, Any]]:
    import pyarrow as pa

    done = 0
    try:
        with pa.OSFile(str(path)) as file:  # A memory map would grow the resident size.
            if file.read_at(6, 0) == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                file.seek(0)
                batches = reader = pa.ipc.open_stream(file)
            decode = row_decoder(reader.schema, unpad)
            for batch in batches:
                batch.validate(full=True)  # Damaged offsets would crash the process.
                for start in range(0, len(batch), _ROWS_PER_READ):
                    for row in batch.slice(start, _ROWS_PER_READ).to_pylist():
                        yield decode(row)
                        done += 1
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{path}, row {done + 1}: not a valid Arrow file ({str(error).strip()[:200]}). Unpack "
            "it if it is an archive, or else save or copy it again."
        ) from None


def row_decoder(schema: Any, unpad: bool) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Padding is removed before JSON is parsed, as a null in that is the user's own."""
    typed = {field.name: field for field in schema if _holds_json(field)}

    def decode(row: dict[str, Any]) -> dict[str, Any]:
        if unpad:
            row = {key: document.without_nulls(value) for key, value in row.items()}
        return row | {key: _parse_json(row[key], typed[key]) for key in typed.keys() & row.keys()}

    return decode


def _is_json(field: Any) -> bool:
    # A pyarrow that does not know the type leaves its name in the metadata.
    name = getattr(field.type, "extension_name", "").encode()
    return _JSON_TYPE in (name, *(field.metadata or {}).values())


def _holds_json(field: Any) -> bool:
    children = map(field.type.field, range(field.type.num_fields))
    return _is_json(field) or any(map(_holds_json, children))


def _parse_json(value: Any, field: Any) -> Any:
    kind = field.type
    if isinstance(value, dict) and kind.num_fields:
        item = getattr(kind, "item_field", None)  # Only a map has one.
        return {key: _parse_json(inner, item or kind[key]) for key, inner in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_field"):
        return [_parse_json(item, kind.value_field) for item in value]
    return json.loads(value) if isinstance(value, str | bytes) and _is_json(field) else value
