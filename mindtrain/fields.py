"""Declaring the fields of config dataclasses, with their help and their range."""

import dataclasses
import math
import operator
from typing import Any, Literal, TypeVar, get_args, get_origin

from mindtrain.errors import ConfigError, did_you_mean

T = TypeVar("T")
Field = dataclasses.Field[Any]

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
# These are one letter from a choice of ours, and are something else.
_OTHER_METHODS = ("dapo", "dft", "geglu", "reglu", "adam", "adamax", "adam8bit", "dp")


def setting(
    default: T, help: str, *, path: bool = False, compare: bool = True, **bounds: float
) -> T:
    """A field with a flag and a YAML key. `bounds`: at_least, above, at_most, below."""
    metadata = {"help": help, "path": path, "bounds": bounds}
    return dataclasses.field(default=default, compare=compare, metadata=metadata)


def item_type(field: Field) -> Any:
    """Returns X for a field of type X, `X | None` or `tuple[X, ...]`."""
    return get_args(field.type)[0] if is_optional(field) or is_list(field) else field.type


def is_list(field: Field) -> bool:
    return get_origin(field.type) is tuple


def is_optional(field: Field) -> bool:
    return type(None) in get_args(field.type)


def choices(field: Field) -> tuple[Any, ...]:
    return get_args(item_type(field)) if get_origin(item_type(field)) is Literal else ()


def help_text(field: Field) -> str:
    text: str = field.metadata["help"]
    if choices(field) and field.name not in ("amp", "use_wandb"):
        text += f" [{', '.join(map(str, choices(field)))}]"
    if "default" not in text and field.default not in (None, (), "") and field.default is not False:
        shown = f"{field.default:g}" if isinstance(field.default, float) else field.default
        text += f"; default: {shown}"
    return text


def describe_problem(field: Field, value: Any) -> str | None:
    """Says what is wrong with this value for this field, if anything is."""
    if choices(field) and value not in (*choices(field), field.default):
        names = [str(choice) for choice in choices(field)]
        hint = "" if value in _OTHER_METHODS else did_you_mean(str(value), names)
        if field.name == "name" and "." in str(value):
            hint = " A class of your own goes in the section's class_path."
        return f"must be one of {', '.join(names)}, not {value!r}.{hint}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"must be a finite number, not {value}."
    for name, bound in field.metadata["bounds"].items():
        if value is not None and not _BOUNDS[name](value, bound):
            return f"must be {name.replace('_', ' ')} {bound}, not {value}."
    return None


def check_fields(config: Any, section: str) -> None:
    for field in dataclasses.fields(config):
        if problem := describe_problem(field, getattr(config, field.name)):
            raise ConfigError(f"{section}.{field.name} {problem}")
