"""From what users write to typed values. A value's meaning comes from its field's type."""

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from mindtrain.checkpoint.config import LATEST
from mindtrain.config.text import json_object
from mindtrain.errors import ConfigError
from mindtrain.fields import complaint
from mindtrain.paths import expand_home

Field = dataclasses.Field[Any]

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
    return field.name in _SWITCHES or _base_type(field) is bool


def is_list(field: Field) -> bool:
    return get_origin(field.type) is tuple


def convert(field: Field, raw: Any, where: str) -> Any:
    """`where` names the flag, or the file, line and key, for errors."""
    if is_list(field):
        items = raw if isinstance(raw, list | tuple) else [] if raw is None else [raw]
        return tuple(_convert_one(field, get_args(field.type)[0], item, where) for item in items)
    optional = type(None) in get_args(field.type)
    if optional and (raw is None or str(raw).lower() in ("null", "none")):
        return None
    if field.name == "deepspeed_config":
        return json_object(raw, where)
    value = _convert_one(field, _base_type(field), raw, where)
    if problem := complaint(field, value):
        raise ConfigError(f"{where} {problem}")
    return value


def _base_type(field: Field) -> Any:
    options = get_args(field.type)
    return options[0] if type(None) in options else field.type


def _convert_one(field: Field, kind: Any, raw: Any, where: str) -> Any:
    if raw is None or raw == "":
        raise ConfigError(f"{where} needs a value.")
    if isinstance(raw, list | tuple | dict):
        raise ConfigError(f"{where} takes a single value here, not a list or a mapping.")
    text = os.fspath(raw) if isinstance(raw, os.PathLike) else str(raw)
    word = text.strip().lower()
    if word in _BOOLEANS and field.name in _SWITCHES:
        return _SWITCHES[field.name][0 if _BOOLEANS[word] else 1]
    if word in _BOOLEANS and kind is bool:
        return _BOOLEANS[word]
    if get_origin(kind) is Literal or field.name == "preset":
        return _SYNONYMS.get(word, word)
    if kind is str:
        return str(expand_home(text)) if field.metadata["path"] and text[0] == "~" else text
    try:
        return _number(kind, word)
    except (ArgumentError, ValueError, OverflowError):
        raise ConfigError(f"{where} must be {_EXPECTED[kind]}, not {text[:80]!r}.") from None


def _number(kind: type, word: str) -> Any:
    number = float(word)  # also keeps YAML's octal, sexagesimal and nesting out
    if word.lstrip("+-").replace("_", "").isdecimal():
        number = int(word)
    elif number.is_integer():  # 5e4 steps
        number = int(number)
    return _checker(kind).parse_object({"value": number}).value


@functools.cache
def _checker(kind: type) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--value", type=kind)
    return parser


def anchored(field: Field, value: Any) -> Any:
    """Local paths made absolute, so that a saved config works from any folder."""
    if isinstance(value, tuple):
        return tuple(anchored(field, item) for item in value)
    if field.name == "tasks" and "=" in value and "://" not in value:
        task, _, path = value.partition("=")
        return f"{task}={expand_home(path).absolute()}" if path else value
    if not (field.metadata["path"] and value) or field.name in ("out_dir", "resume"):
        return value
    is_local = "://" not in value and (is_list(field) or Path(value).exists())
    return str(Path(value).absolute()) if is_local or field.name == "cache_dir" else value
