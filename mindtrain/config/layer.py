"""One source of settings, such as a file or the command line, as typed values by dotted key."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mindtrain.config.names import FIELDS, KEYS, is_json, normalise
from mindtrain.config.values import anchored, convert
from mindtrain.errors import ConfigError, did_you_mean

Layer = dict[str, Any]


class Entry(NamedTuple):
    name: str  # as the user wrote it
    value: Any
    origin: str = ""  # the file and line, as the start of an error


def entries_of(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[Entry]:
    for name, value in mapping.items():
        if isinstance(value, Mapping) and not is_json(f"{prefix}{name}"):
            yield from entries_of(value, f"{prefix}{name}.")
        else:
            yield Entry(f"{prefix}{name}", value)


def make_layer(entries: Iterable[Entry]) -> Layer:
    layer: Layer = {}
    amp = None
    for entry in entries:
        name = normalise(entry.name)
        if name not in KEYS:
            raise ConfigError(f"{entry.origin}{entry.name} is not a setting.{_suggestion(name)}")
        field = FIELDS[KEYS[name]]
        value = anchored(field, convert(field, entry.value, f"{entry.origin}{entry.name}"))
        if name == "use_wandb":
            if value != "none":  # off leaves the tracker as it is
                layer[KEYS[name]] = "wandb"
        elif name == "amp":
            amp = value
        else:
            layer[KEYS[name]] = value
    # As in other trainers, `amp` switches and `amp_dtype` chooses, in either order.
    if amp == "fp32" or (amp and "backend.precision" not in layer):
        layer["backend.precision"] = amp
    return layer


def _suggestion(name: str) -> str:
    leaf = name.rpartition(".")[2]
    elsewhere = [key for key in FIELDS if key.endswith(f".{leaf}")] or [KEYS.get(leaf, "")]
    if elsewhere[0]:
        return f" Did you mean {elsewhere[0]}?"
    return did_you_mean(name, KEYS) or " `mindtrain fit --help` lists them."
