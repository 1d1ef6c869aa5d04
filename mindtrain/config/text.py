"""Reading the small text files that hold settings."""

import codecs
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mindtrain.errors import ConfigError
from mindtrain.paths import expand_home

MAX_BYTES = 2**20
MAX_DEPTH = 8


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, the limit for a config. Was it meant for --data?")
    data = path.read_bytes()
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8. Save the file as UTF-8.") from None


def json_object(raw: Any, where: str) -> str:
    """From a mapping, JSON text or a file, as text, so that a saved config needs no other file."""
    text = json.dumps(dict(raw)) if isinstance(raw, Mapping) else str(raw)
    if not text.lstrip().startswith("{"):
        path = expand_home(text)
        if not path.is_file():
            raise ConfigError(f"{where}: there is no file {path}. Give a JSON file, or JSON text.")
        text, where = read_text(path), str(path)
    try:
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{where}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except RecursionError:
        content = None
    if not isinstance(content, dict) or _is_deeper(content, MAX_DEPTH):
        raise ConfigError(f"{where} must be a JSON object, nested at most {MAX_DEPTH} deep.")
    return json.dumps(content)


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
