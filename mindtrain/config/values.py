"""Turns what users write into typed values. A value's meaning comes from its field's type."""

import codecs
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from mindtrain.checkpoint.config import LATEST
from mindtrain.errors import ConfigError
from mindtrain.fields import Field, choices, describe_problem, item_type
from mindtrain.paths import expand_home

MAX_BYTES = 2**20
MAX_DEPTH = 8

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(
    ("false", "0", "no", "off"), False
)
# What on and off mean, for the switches that are not plain booleans.
_SWITCHES = {
    "precision": ("bf16", "fp32"),
    "grad_checkpointing": ("block", "none"),
    "resume": (LATEST, None),
    "budget": ("auto", None),
    "offload": ("optimizer", "none"),
    "tracker": ("mlflow", "none"),
    "amp": ("on", "fp32"),
    "use_wandb": ("wandb", "none"),
}
_SYNONYMS = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "half": "fp16",
    "float32": "fp32",
    "float8": "fp8",
}
_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false"}


def is_switch(field: Field) -> bool:
    return field.name in _SWITCHES or item_type(field) is bool


def is_list(field: Field) -> bool:
    return get_origin(field.type) is tuple


def is_null(raw: Any) -> bool:
    return raw is None or (isinstance(raw, str) and raw.lower() in ("null", "none"))


def as_list(raw: Any) -> list[Any]:
    return list(raw) if isinstance(raw, list | tuple) else [] if raw is None else [raw]


def convert(field: Field, raw: Any, where: str) -> Any:
    """`where` names the flag, or the file, line and key, for errors."""
    if is_list(field):
        return tuple(_convert_item(field, item, where) for item in as_list(raw))
    if type(None) in get_args(field.type) and is_null(raw):
        return None
    if field.name == "deepspeed_config":  # It is kept as text, so a saved config needs no file.
        return json.dumps(json_object(raw, where))
    value = _convert_item(field, raw, where)
    if problem := describe_problem(field, value):
        raise ConfigError(f"{where} {problem}")
    return value


def _convert_item(field: Field, raw: Any, where: str) -> Any:
    if raw is None or raw == "":
        raise ConfigError(f"{where} needs a value.")
    if isinstance(raw, list | tuple | dict):
        raise ConfigError(f"{where} takes a single value here, not a list or a mapping.")
    text = os.fspath(raw) if isinstance(raw, os.PathLike) else str(raw)
    word, kind = text.strip().lower(), item_type(field)
    if word in _BOOLEANS and field.name in _SWITCHES:
        return _SWITCHES[field.name][0 if _BOOLEANS[word] else 1]
    if choices(field) or field.name == "preset":
        return _SYNONYMS.get(word, word)
    if kind is str:  # jsonargparse would try to read it as YAML.
        return str(expand_home(text)) if field.metadata["path"] and text[0] == "~" else text
    try:
        value = _BOOLEANS[word] if kind is bool else _number(word)
        return _typed_parser(kind).parse_object({"value": value}).value
    except (ArgumentError, KeyError, ValueError, OverflowError):
        raise ConfigError(f"{where} must be {_EXPECTED[kind]}, not {text[:80]!r}.") from None


def _number(word: str) -> float:
    """Reads 010 as ten and 5e4 as a whole number. YAML reads them as eight and as text."""
    number = float(word)
    if word.lstrip("+-").replace("_", "").isdecimal():
        return int(word)
    return int(number) if number.is_integer() else number


@functools.cache
def _typed_parser(kind: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    return parser


def with_absolute_paths(field: Field, value: Any) -> Any:
    """Makes local paths absolute, so that a saved config works from any folder."""
    if isinstance(value, tuple):
        return tuple(with_absolute_paths(field, item) for item in value)
    if field.name == "tasks" and "=" in value and "://" not in value:
        task, _, path = value.partition("=")
        return f"{task}={expand_home(path).absolute()}" if path else value
    if not (field.metadata["path"] and value) or field.name in ("out_dir", "resume"):
        return value
    is_local = "://" not in value and (is_list(field) or Path(value).exists())
    return str(Path(value).absolute()) if is_local or field.name == "cache_dir" else value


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


def json_object(raw: Any, where: str) -> dict[str, Any]:
    """Takes a mapping, JSON text, or the path of a JSON file."""
    try:
        text = os.fspath(raw) if isinstance(raw, str | os.PathLike) else None
        if text is None:
            text = json.dumps(raw, default=_json_value)
        elif not text.lstrip().startswith("{"):
            path = expand_home(text)
            if not path.is_file():
                raise ConfigError(
                    f"{where}: there is no file {path}. Give a JSON file, or JSON text."
                )
            text, where = read_text(path), str(path)
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{where}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except TypeError:
        raise ConfigError(
            f"{where} takes only values that YAML can store. Name a function or class by its "
            "import path, or pass the finished object to mindtrain.fit."
        ) from None
    except (RecursionError, ValueError):
        content = None
    if not isinstance(content, dict) or _is_deeper(content, MAX_DEPTH):
        raise ConfigError(f"{where} must be a JSON object, nested at most {MAX_DEPTH} deep.")
    return content


def _json_value(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
