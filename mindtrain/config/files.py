"""Config files: finding them, and reading them with their line numbers."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from mindtrain.config.layer import Entry, Layer, make_layer
from mindtrain.config.names import KEYS, is_json, normalise
from mindtrain.config.schema import CONFIG_VERSION, Config
from mindtrain.config.text import MAX_DEPTH, read_text
from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.paths import expand_home

_LOOK_ALIKE_AFTER_KEY = re.compile(r"(?m)^( *[A-Za-z0-9_.-]+)(?::[\xa0\u3000]|：)")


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
        name = normalise(entry.name)
        key = name if name in ("amp", "version") else KEYS.get(name, name)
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
    """Nodes, not values: YAML's own guesses (`off` a boolean, `1e-4` a string) are often wrong."""
    # Pasted from a page or typed with a Chinese keyboard, these look like what YAML needs.
    text = _LOOK_ALIKE_AFTER_KEY.sub(r"\1: ", read_text(path))
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise ConfigError(f"{_origin(path, event)}nested more than {MAX_DEPTH} deep.")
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
        if isinstance(node, yaml.MappingNode) and is_json(name):
            yield Entry(name, _as_json(path, node, set()), origin)
        elif isinstance(node, yaml.MappingNode) and not section:
            yield from _entries(path, node, f"{name}.")
        elif not (normalise(name) in Config.__annotations__ and _value(node) is None):
            yield Entry(name, _value(node), origin)


def _value(node: yaml.Node, inside: bool = False) -> Any:
    """Text, null, or a list of those. Anything deeper is kept empty, for its field to refuse."""
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and not inside:
        return [_value(item, inside=True) for item in node.value]
    return {}


def _as_json(path: Path, node: yaml.Node, seen: set[int]) -> Any:
    if isinstance(node, yaml.ScalarNode):
        try:  # JSON's reading first, in which 5e8 is a number
            return json.loads(node.value)
        except (ValueError, RecursionError):
            return {"true": True, "false": False}.get(node.value.lower(), node.value)
    if id(node) in seen:
        raise ConfigError(f"{_origin(path, node)}aliases cannot be used here. Write it out.")
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return [_as_json(path, item, seen) for item in node.value]
    return {str(key.value): _as_json(path, value, seen) for key, value in node.value}


def _origin(path: Path, place: Any) -> str:
    return f"{path}, line {place.start_mark.line + 1}: "
