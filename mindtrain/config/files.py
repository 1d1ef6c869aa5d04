"""Finds a config file, and loads its YAML within limits."""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.paths import expand_home, suggest_path

MAX_DEPTH = 8
_MAX_ALIASES = 100
# Values inside these two have no declared type, so they are read as JSON, where 5e8 is a number.
_UNTYPED = re.compile(r"(?i)deepspeed.config|(init.args)")
_LOOK_ALIKE_AFTER_KEY = re.compile(r"(?m)^(\ufeff? *[A-Za-z0-9_.-]+)(?::[\xa0\u3000]|：)")


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.name: file for file in sorted(folder.glob("*.yaml"))}


def is_shipped(path: Path) -> bool:
    return path.resolve() in shipped_configs().values()


def find_config(name: str | Path) -> Path:
    path, shipped = expand_home(name), shipped_configs()
    if path.is_file():
        return path
    spellings = (path.name, f"{path.name}.yaml") if path.parent in (Path(), Path("configs")) else ()
    match = next((spelling for spelling in spellings if spelling in shipped), None)
    if (of_run := path / "config.yaml").is_file():
        # Runs are named after their config, so this one's code may not be what was asked for.
        if match and re.search(b"(?i)class.path|callbacks", read_bytes(of_run)):
            raise ConfigError(f"{name} can mean two configs. Give {match}, or {of_run}.")
        return of_run
    if match:
        return shipped[match]
    # The recipe for one card suits another, so the card's number does not count.
    guess = re.sub(r"(?i)^rtx\d+", "rtx3090", path.stem)
    hint = suggest_path(path) or did_you_mean(f"{guess}.yaml", shipped)
    raise ConfigError(
        f"There is no config {name}.{hint} Give a path, or one of {', '.join(shipped)}."
    )


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size > 2**20:
        raise ConfigError(f"{path} is over 1 MiB, the limit for a config. Was it meant for --data?")
    return path.read_bytes()


def load_yaml(path: Path) -> tuple[list[tuple[str, Any]], dict[str, str]]:
    """Returns pairs, as a file may repeat a section, and the file and line of each dotted name."""
    data = read_bytes(path)
    try:
        loader = _Loader(data, path)
        root: Any = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(
            f"{path}, line {line}: not valid YAML: {error.problem}. "
            "Indent with spaces, and put a space after each colon."
        ) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if root is None:
        raise ConfigError(f"{path} has no settings. Fill it in, or leave out --config.")
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{loader.places['']}expected `key: value` lines.")
    return loader.construct_pairs(root), loader.places


class _Loader(yaml.BaseLoader):
    """Leaves values as text, since only a setting's type can tell what `off` or `010` means."""

    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(data)
        # Pasted from a page or typed with a Chinese keyboard, these look like what YAML needs.
        self.buffer = _LOOK_ALIKE_AFTER_KEY.sub(r"\1: ", self.buffer)
        if path.suffix.lower() == ".json":  # JSON is YAML, except that it may indent with tabs.
            self.buffer = self.buffer.replace("\t", " ")
        self.path, self.aliases = path, 0
        self.places: dict[str, str] = {}
        self.parents: list[tuple[str, str | None]] = []  # Each has a dotted name and an anchor.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """`index` is the key of a mapping's value, the number of a list's item, or else None."""
        if parent and index is None:  # This node is a key.
            if not self.check_event(yaml.ScalarEvent):
                self._refuse("a key must be a plain name.")
            return super().compose_node(parent, index)
        outer = self.parents[-1][0] if parent else ""
        name = f"{outer}.{getattr(index, 'value', index)}".lstrip(".") if parent else ""
        if outer and name in self.places and not _UNTYPED.search(outer):
            self._refuse(f"{name} is set twice. Remove one of them.", index)
        self.places[name] = self._place(index)
        if self.check_event(yaml.AliasEvent):
            self.aliases += 1
            target = self.anchors.get(self.peek_event().anchor)
            could_multiply = isinstance(target, yaml.CollectionNode) and any(
                anchor for _, anchor in self.parents
            )
            if self.aliases > _MAX_ALIASES or could_multiply:
                self._refuse(
                    f"a file takes {_MAX_ALIASES} aliases, and no anchor that holds an alias of "
                    "a list or mapping. Write out what this one stands for."
                )
        if len(self.parents) >= MAX_DEPTH and self.check_event(yaml.CollectionStartEvent):
            self._refuse(f"nested more than {MAX_DEPTH} deep.")
        self.parents.append((name, self.peek_event().anchor))
        node = super().compose_node(parent, index)
        self.parents.pop()
        if isinstance(node, yaml.ScalarNode):
            return yaml.ScalarNode(node.tag, _scalar(node, outer))
        return node

    def _place(self, index: Any) -> str:
        at = index if isinstance(index, yaml.Node) else self.peek_event()
        return f"{self.path}, line {at.start_mark.line + 1}: "

    def _refuse(self, problem: str, index: Any = None) -> NoReturn:
        raise ConfigError(self._place(index) + problem)


def _scalar(node: yaml.ScalarNode, outer: str) -> Any:
    is_null = not node.style and node.value in ("", "~", "null", "Null", "NULL")
    if is_null or node.tag.endswith(":null"):
        return None
    # Quotes keep an argument as text. DeepSpeed's configs often have quoted numbers.
    if (inside := _UNTYPED.search(outer)) and not (inside[1] and node.style):
        try:
            return json.loads(node.value)
        except (ValueError, RecursionError):
            return {"true": True, "false": False}.get(node.value.lower(), node.value)
    return node.value
