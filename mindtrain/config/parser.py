"""The jsonargparse parser, which reads flags, files and mappings, and writes configs."""

import argparse
import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentParser, Namespace, set_dumper

from mindtrain.config.files import MAX_DEPTH
from mindtrain.config.names import aliases, intended_name, normalise
from mindtrain.config.values import PARSER_MODE, SWITCHES, argument_type
from mindtrain.errors import ConfigError
from mindtrain.fields import Field, describe_problem, help_text, is_list, is_optional, item_type
from mindtrain.streams import typed_text

Settings = dict[str, Any]  # It holds the typed values of one source, by dotted key.
Pairs = Iterable[tuple[str, Any]]

_VERBATIM = (
    "--prompt",
    "--stop",
    "--system",
    "--api-key",
    "--password",
)  # Their values are text, whatever they look like.
_VALUE_ERROR = re.compile(r'Parser key "(.+?)":(?s:.*?Not of type \w+:)? (.*)')


class _Dumper(yaml.SafeDumper):
    """Also quotes the text that JSON takes for a number, as init_args are read as JSON."""


_Dumper.add_implicit_resolver(
    "!number", re.compile(r"-?[\d.]+[eE][-+]?\d+$|NaN$|-?Infinity$"), None
)
_dump: Any = functools.partial(yaml.dump, Dumper=_Dumper, sort_keys=False)
set_dumper("utf8_yaml", functools.partial(_dump, allow_unicode=True))
set_dumper("ascii_yaml", _dump)


class _Extend(argparse._AppendAction):
    """argparse's own `extend` cannot find earlier values under a dotted key."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        namespace[self.dest] = [*namespace.get(self.dest, ()), *values]


class SettingsParser(ArgumentParser):
    """Has a typed argument for each field. With `prog`, it is a command's, and has short flags."""

    def __init__(self, fields: dict[str, Field], prog: str | None = None, **texts: Any) -> None:
        super().__init__(prog=prog, parser_mode=PARSER_MODE, allow_abbrev=False, **texts)
        self.formatter_class = argparse.HelpFormatter  # jsonargparse's shows our internal types.
        self.fields = fields
        self.keys = {name: key for key in fields for name in (*aliases(key), key)}
        self.arguments: dict[str, Any] = {}
        self._sources: dict[str, str] = {}  # Errors name each key by its flag, or file and line.
        group_of = functools.cache(self.add_argument_group)
        for key, field in fields.items():
            # In a mapping, jsonargparse would take the section `model` for the flag --model.
            names = [*aliases(key), key] if "." in key else [key, *aliases(key)]
            names = [name for name in names if not name.startswith("compat.")] if prog else [key]
            flags = list(map(_as_flag, names))
            kind: dict[str, Any] = {"dest": key, "metavar": "X"}
            if is_positional(field):
                flags, kind = names, {"nargs": "*", "metavar": "RUN"}
            elif is_list(field):
                kind |= {"nargs": "+", "action": _Extend}
            elif field.name in SWITCHES or item_type(field) is bool:
                kind |= {"nargs": "?", "const": "true"}
            if flags[0] not in _VERBATIM:
                kind["type"] = argument_type(field)
            group = group_of(key.split(".")[0]) if "." in key else self
            text = help_text(field).replace("%", "%%")
            self.arguments[key] = group.add_argument(
                *flags, default=argparse.SUPPRESS, help=text, **kind
            )
            self._sources[key] = flags[0]

    def parse_flags(self, words: Sequence[str]) -> Settings:
        return _as_settings(self.parse_args(self._normalise_argv(words), env=False, defaults=False))

    def asks_for_help(self, words: Sequence[str]) -> bool:
        """After --prompt and its like, such a word is text."""
        texts = {normalise(flag) for flag in _VERBATIM}
        return any(
            word in ("-h", "--help", "--help-all") and self.keys.get(normalise(before)) not in texts
            for before, word in itertools.pairwise(("", *words))
        )

    def parse_pairs(self, pairs: Pairs, places: Mapping[str, str] = {}) -> Settings:
        """Parses a mapping's items, with aliases renamed. For a file, `places` has their lines."""
        renamed: dict[str, Any] = {}
        for written, raw in _flatten_sections(pairs):
            name, value = _nest_argument(written, raw)
            source, key = places.get(written, "") + written, self.keys.get(normalise(name))
            if key is None:
                hint = self._hint(name, str) or " `mindtrain fit --help-all` lists them."
                if f"{normalise(name).partition('.')[0]}.class_path" in renamed:
                    hint = " The arguments of a class go under init_args."
                raise ConfigError(f"{source} is not a setting.{hint}")
            if is_list(self.fields[key]) and not isinstance(value, list | tuple):
                value = [] if value is None else [value]
            if key.endswith(".init_args"):
                value = [*renamed.get(key, ()), *value]
            elif places and key in renamed:
                raise ConfigError(f"{source} is set twice. Remove one of them.")
            renamed[key] = list(value) if isinstance(value, list | tuple) else value
            self._sources[key] = source
        return _as_settings(self.parse_object(renamed, env=False, defaults=False))

    def validate(self, namespace: Namespace, *_: Any, **__: Any) -> None:
        """Checks the choices and bounds. Parsing has already checked the names and types."""
        for key, value in namespace.items():
            if value in (None, "none", "null") and re.search("amp.dtype$", self._sources[key]):
                namespace[key] = value = "fp32"  # train-llm-from-scratch turns it off this way.
            if value is None and not is_optional(self.fields[key]):
                raise ConfigError(f"{self._sources[key]} needs a value.")
            if problem := describe_problem(self.fields[key], value):
                raise ConfigError(f"{self._sources[key]} {problem}")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        if found := _VALUE_ERROR.match(message):
            raise ConfigError(f"{self._sources[found[1]]} {found[2]}") from None
        raise ConfigError(f"{message.rstrip('.')}. See `{self.prog} --help`.") from None

    def _hint(self, name: str, spell: Callable[[str], str]) -> str:
        meant = intended_name(normalise(name), self.keys)
        return f" Did you mean {spell(meant)}?" if meant and self._is_flag(meant) else ""

    def _is_flag(self, name: str) -> bool:
        return name in self.keys and not is_positional(self.fields[self.keys[name]])

    def _normalise_argv(self, words: Sequence[str]) -> list[str]:
        """Gives each flag its declared spelling, and attaches values that look like flags."""
        result: list[str] = []
        remaining = iter(words)
        for word in remaining:
            name, equals, value = word.partition("=")
            previous = result[-1] if result else ""
            if previous in _VERBATIM or (previous and re.match(r"-\d", word)):
                result[-1] += f"={word}"
            elif not word.startswith("--") or " " in name or name == "--help":
                result.append(word)
            elif _nest_argument(name, value)[0] == name:
                result.append(self._declared_flag(name) + equals + value)
            elif equals or not (value := next(remaining, "--")).startswith("--"):
                name, arguments = _nest_argument(name, value)
                result.append(f"{self._declared_flag(name)}={json.dumps(arguments)}")
            else:
                raise ConfigError(f"{name} needs a value.")
        encoding = sys.getfilesystemencoding()
        result = [
            typed_text(w, encoding) if w.partition("=")[0] in _VERBATIM else w for w in result
        ]
        if sum(word.partition("=")[0] == "--config" for word in result) > 1:
            raise ConfigError("Give --config once, and the rest as flags.")
        return result

    def _declared_flag(self, flag: str) -> str:
        if self._is_flag(normalise(flag)):
            self._sources[key := self.keys[normalise(flag)]] = flag
            return str(self.arguments[key].option_strings[0])
        if flag.startswith("--callbacks."):
            raise ConfigError("Give --callbacks a JSON object with class_path and init_args.")
        hint = self._hint(flag, _as_flag) or f" See `{self.prog} --help-all`."
        raise ConfigError(f"{self.prog} has no flag {flag}.{hint}")


def is_positional(field: Field) -> bool:
    return field.name == "runs" and is_list(field)


def _as_flag(name: str) -> str:
    return "--" + (name if "." in name else name.replace("_", "-"))


def _as_settings(namespace: Namespace) -> Settings:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in namespace.items()}


def _flatten_sections(pairs: Pairs) -> Pairs:
    for name, value in pairs:
        is_section = not re.search(r"(?i)\.|deepspeed.config|callbacks", str(name))
        if is_section and isinstance(value, Mapping):
            yield from ((f"{name}.{leaf}", item) for leaf, item in value.items())
        else:
            yield str(name), value


def _nest_argument(name: str, value: Any) -> tuple[str, Any]:
    """Turns `model.init_args.a.b` and 1 into `model.init_args` and {"a": {"b": 1}}."""
    if not (match := re.fullmatch(r"(.+?\.init[-_]args)\.(.+)", name)):
        return name, value
    for part in reversed(match[2].replace("-", "_").split(".", MAX_DEPTH)):
        value = {part: value}
    return match[1], value
