"""Python iterables and Hugging Face datasets, written to the cache as JSON Lines."""

import codecs
import hashlib
import json
import operator
import uuid
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import date, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from mindtrain import console
from mindtrain.data.formats.document import is_null, without_nulls
from mindtrain.data.storage.cache import cache_root
from mindtrain.errors import DataError

_ITEMS = "strings, dicts or lists of messages"
_FOLDER = "iterables"


def is_spooled(path: str) -> bool:
    return Path(path).parent.name == _FOLDER


def spool(data: Iterable[Any], cache_dir: str | None) -> Path:
    """Reads `data` to its end, and returns a .jsonl file that is named by its content."""
    _check_iterable(data)
    folder, digest = cache_root(cache_dir) / _FOLDER, hashlib.sha256()
    # Each rank writes a file of its own, and equal content ends up under one name.
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(codecs.BOM_UTF8)  # With this mark, --encoding does not apply to the file.
            for line in _lines(data):
                digest.update(line)
                file.write(line)
        return partial.replace(folder / f"{digest.hexdigest()[:32]}.jsonl")
    except OSError as error:
        raise DataError(
            f"Cannot write the data into {folder}: {error.strerror or error}. Choose another "
            "data.cache_dir or, if the iterable has no end, cut it with itertools.islice."
        ) from None
    finally:
        if partial.exists():
            partial.unlink()


def _check_iterable(data: Any) -> None:
    """Refuses what Python would iterate by character, key or column name, or in no fixed order."""
    if isinstance(data, Mapping):
        cure = f"Choose a split, such as data[{next(iter(data), 'train')!r}], or pass a list."
    elif isinstance(data, Set):
        cure = "Its order changes from run to run, so pass sorted(data)."
    elif hasattr(data, "iterrows"):
        cure = 'Pass data.to_dict("records").'
    elif hasattr(data, "to_pylist"):
        cure = "Pass data.to_pylist()."
    elif isinstance(data, str | bytes | Path):
        cure = "Put one text in a list, and name files with the setting data.paths."
    elif not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        cure = "If it is a generator function, call it."
    else:
        return
    raise DataError(f"data= takes an iterable of {_ITEMS}, not a {type(data).__name__}. {cure}")


def _lines(data: Any) -> Iterator[bytes]:
    count, total = 0, operator.length_hint(data)
    is_padded = hasattr(data, "features")  # A Hugging Face dataset is stored by Arrow.
    if not isinstance(data, Iterable) and hasattr(data, "__len__"):  # A loop would ignore it.
        data = map(data.__getitem__, range(total))
    with console.progress("Reading the data", total or 1) as report:
        try:
            for count, item in enumerate(data, 1):
                if is_padded and isinstance(item, dict):
                    item = {
                        key: _unpadded(v, _child(data.features, key)) for key, v in item.items()
                    }
                yield _line(item, count - 1)
                report(count if total else 0, f"{count:,} items")
        except OSError as error:  # It comes from the iterable, and must not blame the cache.
            raise DataError(f"The data failed at index {count}: {error}") from error
    if not count:
        raise DataError("The data has no items. A generator can be read only once: make a new one.")


def _unpadded(value: Any, feature: Any) -> Any:
    """A null inside a dataset's `Json` feature is the user's own."""
    if type(feature).__name__ == "Json":
        return value
    if isinstance(value, dict) and feature is not None:
        return {k: _unpadded(v, _child(feature, k)) for k, v in value.items() if not is_null(v)}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [_unpadded(item, feature.feature) for item in value]
    return without_nulls(value)


def _child(feature: Any, key: str) -> Any:
    return feature.get(key) if isinstance(feature, Mapping) else None


def _line(item: Any, index: int) -> bytes:
    value = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list | tuple) and all(isinstance(turn, Mapping) for turn in value):
        value = {"messages": value}
    elif not isinstance(value, Mapping):
        raise DataError(f"The data's item at index {index} is {item!r:.80}. Give {_ITEMS}.")
    if "input_ids" in value and not any(isinstance(x, str) for x in value.values()):
        raise DataError(f"The data's item at index {index} holds token ids. Give the text itself.")
    try:
        line = json.dumps(value, ensure_ascii=False, default=_as_json)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"The data's item at index {index} cannot be used: {error}.") from None
    # A lone surrogate becomes its JSON escape, which the reader reports as it does in a file.
    return f"{line}\n".encode(errors="backslashreplace")


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, date | time | Decimal | uuid.UUID):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__} value. Convert or remove that column")
