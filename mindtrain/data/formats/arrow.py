"""Arrow files, as `save_to_disk` writes them, a batch at a time. A row stands in for a line."""

import json
from collections.abc import Iterator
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
    for number, row in enumerate(_rows(path), 1):
        try:
            item = field.document(row, number)
            if sum(map(len, item.chunks)) > document.MAX_RECORD_CHARS:
                raise document.too_long()
            yield item
        except RecordError as error:
            yield error.at(number)


def read_records(path: Path, *_: object) -> Iterator[Record | BadRecord]:
    for number, row in enumerate(_rows(path), 1):
        try:
            yield document.to_record(row, number)
        except RecordError as error:
            yield error.at(number)


def _rows(path: Path) -> Iterator[dict[str, Any]]:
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
            row_field = pa.field("row", pa.struct(reader.schema))
            has_json = _JSON_TYPE in reader.schema.serialize().to_pybytes()
            for batch in batches:
                batch.validate(full=True)  # Damaged offsets would crash the process.
                for start in range(0, len(batch), _ROWS_PER_READ):
                    for row in batch.slice(start, _ROWS_PER_READ).to_pylist():
                        yield _parse_json(row, row_field) if has_json else row
                        done += 1
    except (pa.ArrowException, OSError, ValueError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{path}, row {done + 1}: not a valid Arrow file ({str(error).strip()[:200]}). Unpack "
            "it if it is an archive, or else save or copy it again."
        ) from None


def _parse_json(value: Any, field: Any) -> Any:
    kind = field.type
    if isinstance(value, dict) and kind.num_fields:
        return {child.name: _parse_json(value[child.name], child) for child in kind}
    if isinstance(value, list) and hasattr(kind, "value_field"):
        return [_parse_json(item, kind.value_field) for item in value]
    # A pyarrow that does not know the type leaves its name in the metadata.
    names = [getattr(kind, "extension_name", "").encode(), *(field.metadata or {}).values()]
    return json.loads(value) if value is not None and _JSON_TYPE in names else value
