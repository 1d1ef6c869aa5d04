"""The values in a record: lists that were saved as text, switches, and nested text."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mindtrain.data.formats.document import RecordError, is_null, valid_unicode, without_nulls
from mindtrain.data.formats.json_records import check_nesting

_MAX_LITERAL_CHARS = 2**21  # Python's parser needs hundreds of times the text's size in memory.
_STRING = r"""'[^'\\]*+(?:\\.[^'\\]*+)*+'|"[^"\\]*+(?:\\.[^"\\]*+)*+["]"""
# pandas prints a column from Parquet as NumPy arrays, whose items have no commas between them.
_NUMPY = re.compile(
    rf"""(?P<item>{_STRING}|[\]}})\d.]|True|False|None)(?P<gap>\s+(?=['"\[{{\w]))?"""
    r"|\barray(?=\()|,\s*dtype=\w+|(?P<nan>\bnan\b)"
    r"|\bnp\.(?:(?:float|u?int)\d+|str_)(?=\()|\bnp\.(?P<switch>True|False)_"
    r"""|(?P<unclosed>(?s:['"].*))"""  # Or each later quote would be scanned to the end.
)
_SWITCHES = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}


def parsed(value: Any, name: str) -> Any:
    """Reads a string as JSON, or else as the Python literal that pandas writes into a cell."""
    if not isinstance(value, str):
        return value
    try:
        try:
            return check_nesting(json.loads(value, strict=False))
        except json.JSONDecodeError:
            return check_nesting(_python_literal(value, name))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise RecordError("broken", f"{name} is not valid JSON. Repair it.") from None


def parsed_or_text(value: Any) -> Any:
    """Parses a string that is a list or an object. Any other value stays as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(RecordError):
            return parsed(value, "")
    return value


def _python_literal(text: str, name: str) -> Any:
    if len(text) > _MAX_LITERAL_CHARS:
        problem = f"{name} is not JSON, and has over {_MAX_LITERAL_CHARS:,} characters."
        raise RecordError("oversized", f"{problem} Write it as JSON.")

    def as_python(found: re.Match[str]) -> str:
        if found["unclosed"]:
            raise ValueError("a string is not closed")
        item = "None" if found["nan"] else found["item"] or found["switch"] or ""
        return item + ("," if found["gap"] else "")

    source = _NUMPY.sub(as_python, text)
    with warnings.catch_warnings(action="ignore"):  # A stray backslash would cause one.
        value = json.loads(json.dumps(ast.literal_eval(source.strip())))
    return value if source == text else without_nulls(value)


def as_list(value: Any, name: str) -> list[Any]:
    value = parsed(value, name)
    return value if isinstance(value, list) else [] if is_null(value) else [value]


def as_json(value: Any, name: str) -> str:
    try:
        return valid_unicode(json.dumps(value, ensure_ascii=False))
    except TypeError as error:
        raise RecordError("broken", f"{name} is not JSON ({error}). Save it as text.") from None


def as_text(value: Any) -> str:
    if is_strings(value):
        return valid_unicode("\n".join(value))
    if isinstance(value, list | dict | bytes):
        raise RecordError("textless", "a message's content is not text. Remove the record.")
    return "" if is_null(value) else valid_unicode(str(value))


def as_number(value: Any) -> float | None:
    """Reads a weight or a switch, also where a table has made it a string."""
    try:
        return _SWITCHES[word] if (word := str(value).strip().lower()) in _SWITCHES else float(word)
    except ValueError:
        return None


def as_flag(value: Any) -> bool | None:
    """Reads true, false, 1 or 0. A word such as "no" may be an answer, and is no flag."""
    if isinstance(value, list | dict):
        return None
    number = None if str(value).strip().lower() in ("yes", "no", "on", "off") else as_number(value)
    return bool(number) if number in (0, 1) else None


def is_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def strings_in(value: Any) -> Iterator[str]:
    """Yields the strings at any depth, but for those that only name a role or a type."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from strings_in([v for k, v in value.items() if k not in ("role", "from", "type")])
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)
