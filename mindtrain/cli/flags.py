"""A command's flags. They are collected as typed; `settings` gives them their types."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from jsonargparse import ArgumentParser

from mindtrain.config.layer import Entry, make_layer
from mindtrain.config.names import FIELDS, SHORT_NAMES, normalise
from mindtrain.config.resolve import resolve
from mindtrain.config.schema import Config
from mindtrain.config.values import Field, convert, is_list, is_switch
from mindtrain.errors import ConfigError, did_you_mean

_POSITIONAL = "runs"
_VERBATIM = ("prompt", "stop", "system")  # text, whatever it looks like


@dataclasses.dataclass(frozen=True)
class Arguments:
    options: Any  # the command's own dataclass
    settings: list[Entry]

    def config(self) -> Config:
        return resolve(self.options.config, make_layer(self.settings))


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class Flags:
    """`options` is a dataclass of the command's own flags; `keys` are prefixes of settings."""

    def __init__(self, command: str, summary: str, options: type, keys: tuple[str, ...]) -> None:
        self._parser = _Parser(
            prog=f"mindtrain {command}",
            usage="%(prog)s [flags]" + " RUN..." * (command == "report"),
            description=summary,
            epilog="Dashes and underscores are both accepted. A switch works bare, or with true, "
            "false, 1 or 0.",
            allow_abbrev=False,
        )
        self._options = options
        self._own = {field.name: field for field in dataclasses.fields(options)}
        self._spellings = {"help": "--help"}
        self._given: list[Entry] = []
        for name, field in self._own.items():
            self._add(self._parser, field, [name])
        groups: dict[str, Any] = {}
        for key, field in FIELDS.items():
            if key.startswith(keys):
                section = key.split(".")[0]
                groups[section] = groups.get(section) or self._parser.add_argument_group(section)
                self._add(groups[section], field, [*SHORT_NAMES.get(key, ()), key])

    def _add(self, group: Any, field: Field, names: list[str]) -> None:
        given = self._given

        class Collect(argparse.Action):
            def __call__(self, _: Any, __: Any, value: Any, flag: str | None = None) -> None:
                flag = flag or _POSITIONAL
                if is_list(field):  # a repeated flag adds to the list
                    earlier = [e.value for e in given if normalise(e.name) in names]
                    value = [*earlier[-1], *value] if earlier else value
                given.append(Entry(flag, value))

        flags = ["--" + (name if "." in name else name.replace("_", "-")) for name in names]
        if field.name == _POSITIONAL:
            group.add_argument(
                _POSITIONAL,
                nargs="*",
                default=argparse.SUPPRESS,
                action=Collect,
                metavar="RUN",
                help=help_text(field).replace("%", "%%"),
            )
            return
        self._spellings |= dict(zip(names, flags, strict=True))
        arity = {"nargs": "+"} if is_list(field) else {}
        group.add_argument(
            *flags,
            dest=names[-1].replace(".", "_"),
            action=Collect,
            default=argparse.SUPPRESS,
            metavar="X",
            help=help_text(field).replace("%", "%%"),
            **({"nargs": "?", "const": "true"} if is_switch(field) else arity),
        )

    def parse(self, words: Sequence[str]) -> Arguments:
        self._parser.parse_args(self._respell(words), env=False)
        own, settings = {}, []
        for entry in self._given:
            if field := self._own.get(normalise(entry.name)):
                if field.name == "config" and "config" in own:
                    raise ConfigError("Give --config once, and the rest as flags.")
                if field.name in _VERBATIM:
                    own[field.name] = tuple(entry.value) if is_list(field) else entry.value
                else:
                    own[field.name] = convert(field, entry.value, entry.name)
            else:
                settings.append(entry)
        return Arguments(self._options(**own), settings)

    def _respell(self, words: Sequence[str]) -> list[str]:
        result: list[str] = []
        for word in words:
            name, equals, value = word.partition("=")
            is_flag = word.startswith("--") and " " not in name
            if result[-1:] in ([f"--{name}"] for name in _VERBATIM) or (
                word[:1] == "-" and word[1:2].isdigit() and result
            ):
                result[-1] += f"={word}"  # a value, whatever it looks like
            elif is_flag and normalise(name) not in self._spellings:
                hint = did_you_mean("--" + name[2:].replace("_", "-"), self._spellings.values())
                hint = hint or f" See `{self._parser.prog} --help`."
                raise ConfigError(f"{self._parser.prog} has no flag {name}.{hint}")
            else:
                result.append(
                    self._spellings[normalise(name)] + equals + value if is_flag else word
                )
        return result


def help_text(field: Field) -> str:
    text = field.metadata["help"]
    if get_origin(field.type) is Literal:
        text += f" [{', '.join(map(str, get_args(field.type)))}]"
    if "default" not in text and field.default not in (None, (), "") and field.default is not False:
        shown = f"{field.default:g}" if isinstance(field.default, float) else field.default
        text += f"; default: {shown}"
    return text
