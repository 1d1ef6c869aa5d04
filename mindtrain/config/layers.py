"""Reads one source of settings into a layer: typed values by dotted key.

A source is a YAML file, a Python mapping or the command line.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from mindtrain.config import values
from mindtrain.config.components import Component
from mindtrain.config.names import FIELDS, KEYS, normalise, split_argument, takes_mapping
from mindtrain.config.schema import CONFIG_VERSION, SECTIONS
from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.paths import expand_home

Layer = dict[str, Any]

_LOOK_ALIKE_AFTER_KEY = re.compile(r"(?m)^( *[A-Za-z0-9_.-]+)(?::[\xa0\u3000]|：)")


class Entry(NamedTuple):
    name: str  # as the user wrote it
    value: Any
    origin: str = ""  # the file and line, as the start of an error


def entries_of(mapping: Mapping[str, Any], prefix: str = "") -> Iterator[Entry]:
    for name, value in mapping.items():
        if isinstance(value, Mapping) and not takes_mapping(f"{prefix}{name}"):
            yield from entries_of(value, f"{prefix}{name}.")
        else:
            yield Entry(f"{prefix}{name}", value)


def make_layer(entries: Iterable[Entry]) -> Layer:
    layer: Layer = {}
    for entry in entries:
        name, argument = split_argument(entry.name)
        name, where = normalise(name), f"{entry.origin}{entry.name}"
        if name not in KEYS:
            raise ConfigError(f"{where} is not a setting.{_suggestion(name)}")
        key = KEYS[name]
        if key == "callbacks":
            items = [item for item in values.as_list(entry.value) if not values.is_null(item)]
            layer[key] = tuple(_callback(item, where) for item in items)
        elif key.endswith(".init_args"):
            layer[key] = merge(layer.get(key, {}), _init_args(entry.value, argument, where))
        else:
            value = values.convert(FIELDS[key], entry.value, where)
            if key != "tracking.use_wandb":
                layer[key] = values.with_absolute_paths(FIELDS[key], value)
            elif value not in ("none", None):  # When it is off, the tracker stays as it is.
                layer["tracking.tracker"] = "wandb"
    # As in other trainers, `amp` switches and `amp_dtype` chooses. Where they come from
    # different layers, `amp` has to stay until the layers are stacked.
    amp = layer.pop("backend.amp", None)
    if amp == "fp32" or (amp == "on" and "backend.precision" not in layer):
        layer["backend.amp"] = amp
    elif amp:
        layer.setdefault("backend.precision", amp)
    return layer


def merge(lower: dict[str, Any], higher: dict[str, Any]) -> dict[str, Any]:
    """Merges nested arguments. Those of one class do not carry over to another."""
    if lower.get("class_path", higher.get("class_path")) != (lower | higher).get("class_path"):
        return higher
    nested = [key for key in higher if type(lower.get(key)) is type(higher[key]) is dict]
    return lower | higher | {key: merge(lower[key], higher[key]) for key in nested}


def _init_args(raw: Any, argument: str, where: str) -> dict[str, Any]:
    for name in reversed(argument.split(".")) if argument else ():
        raw = {name: raw}
    return {} if raw is None else values.json_object(raw, where)


def _callback(raw: Any, where: str) -> Component:
    is_class_path = isinstance(raw, str) and not raw.lstrip().startswith("{")
    content = {"class_path": raw} if is_class_path else values.json_object(raw, where)
    class_path, init_args = content.pop("class_path", None), content.pop("init_args", None)
    if content or not (class_path and isinstance(class_path, str)):
        raise ConfigError(f"{where}: give each one a class_path, and its arguments in init_args.")
    return Component(class_path, _init_args(init_args, "", where))


def _suggestion(name: str) -> str:
    leaf = name.rpartition(".")[2]
    elsewhere = [key for key in FIELDS if key.endswith(f".{leaf}")] or [KEYS.get(leaf, "")]
    if elsewhere[0]:
        return f" Did you mean {elsewhere[0]}?"
    return did_you_mean(name, KEYS) or " `mindtrain fit --help` lists them."


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    installed = package / "configs"
    folder = installed if installed.is_dir() else package.parent / "configs"
    return {path.name: path for path in sorted(folder.glob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    path, shipped = expand_home(name), shipped_configs()
    if path.is_file():
        return path
    if (path / "config.yaml").is_file():
        return path / "config.yaml"
    if path.parent in (Path(), Path("configs")):
        for spelling in (path.name, f"{path.name}.yaml"):
            if spelling in shipped:
                return shipped[spelling]
    known = [*shipped, *map(str, path.parent.glob("*.y*ml"))]
    raise ConfigError(
        f"There is no config {name}.{did_you_mean(str(name), known)} "
        f"Give a path, or one of {', '.join(shipped)}."
    )


def read_config(path: Path) -> Layer:
    root = _parse(path)
    if root is None:
        raise ConfigError(f"{path} has no settings. Fill it in, or leave out --config.")
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{_origin(path, root)}expected `key: value` lines.")
    entries: dict[str, Entry] = {}
    for entry in _entries(path, root):
        key = KEYS.get(normalise(entry.name), normalise(entry.name))
        if key in entries:
            raise ConfigError(f"{entry.origin}{entry.name} is set twice. Remove one of them.")
        entries[key] = entry
    version = entries.pop("version", None)
    if version and version.value not in map(str, range(1, CONFIG_VERSION + 1)):
        raise ConfigError(
            f"{version.origin}this mindtrain reads up to version {CONFIG_VERSION}, not "
            f"{version.value}. Upgrade mindtrain."
        )
    return make_layer(entries.values())


def _parse(path: Path) -> yaml.Node | None:
    """Returns nodes, which keep their lines and their text: a loader would read `off` as False."""
    # Pasted from a page or typed with a Chinese keyboard, these look like what YAML needs.
    text = _LOOK_ALIKE_AFTER_KEY.sub(r"\1: ", values.read_text(path))
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > values.MAX_DEPTH:
                raise ConfigError(f"{_origin(path, event)}nested more than {depth - 1} deep.")
        return yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{path}, line {line}: not valid YAML: {error.problem}. "
            "Indent with spaces, and put a space after each colon."
        ) from None
    except yaml.YAMLError:
        raise ConfigError(f"{path} is not a text file. Save it as UTF-8 YAML.") from None


def _entries(path: Path, mapping: yaml.MappingNode, section: str = "") -> Iterator[Entry]:
    for key, node in mapping.value:
        name, origin = f"{section}{key.value}", _origin(path, key)
        if not isinstance(key, yaml.ScalarNode):
            raise ConfigError(f"{origin}a key must be a plain name.")
        if isinstance(node, yaml.CollectionNode) and takes_mapping(name):
            yield Entry(name, _as_json(path, node, set(), "deepspeed" not in name.lower()), origin)
        elif isinstance(node, yaml.MappingNode) and not section:
            yield from _entries(path, node, f"{name}.")
        elif not (normalise(name) in SECTIONS and _value(node) is None):
            yield Entry(name, _value(node), origin)


def _value(node: yaml.Node, inside: bool = False) -> Any:
    """Returns text, None or a list of those. Anything deeper is left for its field to refuse."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and not inside:
        return [_value(item, inside=True) for item in node.value]
    return {}


def _as_json(path: Path, node: yaml.Node, seen: set[int], quoted_is_text: bool) -> Any:
    if isinstance(node, yaml.ScalarNode):
        if (quoted_is_text and node.style) or _value(node) is None:
            return _value(node)
        try:  # JSON's reading comes first, because 5e8 is a number there.
            return json.loads(node.value)
        except (ValueError, RecursionError):
            return {"true": True, "false": False}.get(node.value.lower(), node.value)
    if id(node) in seen:
        raise ConfigError(f"{_origin(path, node)}aliases cannot be used here. Write it out.")
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(path, item, seen, quoted_is_text) for item in node.value]
    return {
        str(key.value): _as_json(path, value, seen, quoted_is_text) for key, value in node.value
    }


def _origin(path: Path, place: Any) -> str:
    return f"{path}, line {place.start_mark.line + 1}: "
