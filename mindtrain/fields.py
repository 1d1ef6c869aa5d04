"""Declaring the fields of config dataclasses, with their help and their range."""

import dataclasses
import math
import operator
from typing import Any, Literal, TypeVar, get_args, get_origin

from mindtrain.errors import ConfigError, did_you_mean

T = TypeVar("T")

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}


def setting(default: T, help: str, *, path: bool = False, **bounds: float) -> T:
    """A field with a flag and a YAML key. `bounds`: at_least, above, at_most, below."""
    metadata = {"help": help, "path": path, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def complaint(field: dataclasses.Field[Any], value: Any) -> str | None:
    """What is wrong with this value for this field, if anything."""
    if get_origin(field.type) is Literal and value not in (choices := get_args(field.type)):
        names = [str(choice) for choice in choices]
        hint = did_you_mean(str(value), names)
        return f"must be one of {', '.join(names)}, not {value!r}.{hint}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"must be a finite number, not {value}."
    for name, bound in field.metadata["bounds"].items():
        if value is not None and not _BOUNDS[name](value, bound):
            return f"must be {name.replace('_', ' ')} {bound}, not {value}."
    return None


def check_fields(config: Any, section: str) -> None:
    for field in dataclasses.fields(config):
        if problem := complaint(field, getattr(config, field.name)):
            raise ConfigError(f"{section}.{field.name} {problem}")
