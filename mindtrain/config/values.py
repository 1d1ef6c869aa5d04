"""Teaches jsonargparse how our users write values, such as `on`, `bfloat16`, `5e4` and `010`."""

import argparse
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from jsonargparse import set_loader
from jsonargparse.typing import register_type

from mindtrain.checkpoint.config import LATEST
from mindtrain.config.components import Component
from mindtrain.config.files import MAX_DEPTH, read_bytes
from mindtrain.errors import ConfigError
from mindtrain.fields import Field, choices, is_list, is_optional, item_type
from mindtrain.paths import expand_home

_BOOLEANS = {"true": True, "1": True, "yes": True, "on": True}
_BOOLEANS |= {"false": False, "0": False, "no": False, "off": False}
# This is what on and off mean for the switches that are not plain booleans.
SWITCHES = {
    "precision": ("bf16", "fp32"),
    "grad_checkpointing": ("block", "none"),
    "resume": (LATEST, None),
    "budget": ("auto", None),
    "offload": ("optimizer", "none"),
    "tracker": ("mlflow", "none"),
    "amp": ("on", "fp32"),
    "use_wandb": ("wandb", "none"),
}
_SYNONYMS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
_SYNONYMS |= {"float32": "fp32", "float8": "fp8"}


class _BadValueError(argparse.ArgumentTypeError, ValueError):
    """Its message is printed after the name of the setting."""


def _text_or_null(text: str) -> str | None:
    return None if text.lower() in ("null", "none") else text


# By default jsonargparse reads each value as YAML, where `off` is False and `010` is eight.
PARSER_MODE = "mindtrain"
set_loader(PARSER_MODE, _text_or_null)


def _text(raw: Any) -> str:
    if raw is None or raw == "":
        raise _BadValueError("needs a value.")
    if isinstance(raw, list | tuple | Mapping):
        raise _BadValueError("takes a single value here, not a list or a mapping.")
    if isinstance(raw, Iterator) or callable(raw):
        raise _BadValueError("takes no Python object. Pass that as an argument of mindtrain.fit.")
    return os.fspath(raw) if isinstance(raw, os.PathLike) else str(raw)


def _path(raw: Any) -> str:
    text = _text(raw)
    return str(expand_home(text)) if text.startswith("~") else text


def _word(raw: Any) -> str:
    word = _text(raw).strip().lower()
    return _SYNONYMS.get(word, word)


def _boolean(raw: Any) -> bool:
    if _word(raw) not in _BOOLEANS:
        raise _BadValueError(f"must be true or false, not {raw!r:.80}.")
    return _BOOLEANS[_word(raw)]


def _switch(other: Callable[[Any], str], on: str, off: str | None) -> Callable[[Any], str | None]:
    return lambda raw: (on if _boolean(raw) else off) if _word(raw) in _BOOLEANS else other(raw)


def _number(raw: Any) -> float:
    text = _text(raw)
    with suppress(ValueError):
        return float(text)
    raise _BadValueError(f"must be a number, not {text!r:.80}.")


def _whole_number(raw: Any) -> int:
    text = _text(raw)
    with suppress(ValueError):
        if float(text).is_integer():
            return int(Decimal(text))  # A float would round a 64-bit seed.
    raise _BadValueError(f"must be a whole number, not {text!r:.80}.")


def _json_object(raw: Any) -> dict[str, Any]:
    """Takes a mapping, JSON text, or the path of a JSON file."""
    is_text = isinstance(raw, str) and raw.lstrip().startswith("{")
    is_path = isinstance(raw, os.PathLike) or (isinstance(raw, str) and not is_text)
    file = expand_home(raw) if is_path else None
    if file and not file.is_file():
        raise _BadValueError(f"takes a JSON file or JSON text, but there is no file {file}.")
    try:
        text = (
            read_bytes(file) if file else raw if is_text else json.dumps(raw, default=_json_default)
        )
        content = json.loads(text)
    except ConfigError as error:
        raise _BadValueError(f"cannot be read: {error}") from None
    except json.JSONDecodeError as error:
        place = f"{file or 'its text'}, line {error.lineno}"
        raise _BadValueError(f"has a mistake in {place}: not valid JSON: {error.msg}.") from None
    except TypeError:
        raise _BadValueError(
            "takes only values that YAML can store. Name a function or class by its import path, "
            "or pass the finished object to mindtrain.fit."
        ) from None
    except (RecursionError, ValueError):
        content = None
    if not isinstance(content, dict) or _is_deeper(content, MAX_DEPTH):
        raise _BadValueError(f"must be a JSON object in UTF-8, nested at most {MAX_DEPTH} deep.")
    return content


def _json_default(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else os.fspath(value)


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)


def _component(raw: Any) -> Component | None:
    if raw is None or (isinstance(raw, str) and not raw.lstrip().startswith("{")):
        return Component(raw) if raw is not None and _text_or_null(_text(raw)) else None
    content = _json_object(raw)
    class_path, init_args = content.pop("class_path", None), content.pop("init_args", None)
    if content or not (class_path and isinstance(class_path, str)):
        raise _BadValueError("needs a class_path for each, with its arguments in init_args.")
    return Component(class_path, _json_object(init_args or {}))


_TYPES: dict[Any, Callable[[Any], Any]] = {int: _whole_number, float: _number, bool: _boolean}
_TYPES |= {str: _text, dict: _json_object, Component: _component}


@functools.cache
def argument_type(field: Field) -> Any:
    """Returns the `type` for add_argument. For a list, it is the type of each item."""
    is_word = choices(field) or field.name == "preset"
    read = _word if is_word else _path if field.metadata["path"] else _TYPES[item_type(field)]
    if is_list(field):
        return read
    if field.name == "deepspeed_config":  # It is kept as text, so a saved config needs no file.
        read = lambda raw: json.dumps(_json_object(raw))  # noqa: E731
    elif field.name in SWITCHES:
        read = _switch(read, *SWITCHES[field.name])
    # Registering int or bool themselves would change them for every parser in the process.
    kind = type(field.name, (), {})
    register_type(kind, serializer=lambda value: value, deserializer=read)
    return kind | None if is_optional(field) else kind
