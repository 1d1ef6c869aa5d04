"""Builds a command's jsonargparse parser from the config dataclasses and the table of aliases."""

import argparse
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from jsonargparse import ArgumentParser

from mindtrain.config.layers import Entry, Layer, make_layer
from mindtrain.config.names import FIELDS, SHORT_NAMES, normalise, split_argument
from mindtrain.config.resolve import resolve
from mindtrain.config.schema import Config
from mindtrain.config.values import convert, is_list, is_switch
from mindtrain.errors import ConfigError, did_you_mean, require_extra
from mindtrain.fields import Field, choices

_POSITIONAL = "runs"
_VERBATIM = ("--prompt", "--stop", "--system")  # Their values are text, whatever they look like.
_SHELLS = ("bash", "zsh", "tcsh")


@dataclasses.dataclass(frozen=True)
class Arguments:
    options: Any  # the command's own dataclass
    settings: Layer

    def config(self) -> Config:
        return resolve(self.options.config, self.settings)


class _Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class Flags:
    """`options` is a dataclass of the command's own flags; `keys` are prefixes of settings."""

    def __init__(self, command: str, summary: str, options: type, keys: tuple[str, ...]) -> None:
        self.parser = _Parser(
            prog=f"mindtrain {command}",
            usage="%(prog)s [flags] RUN..." if command == "report" else "%(prog)s [flags]",
            description=summary,
            epilog="Dashes and underscores are both accepted. A switch works bare, or with true, "
            "false, 1 or 0.",
            allow_abbrev=False,
        )
        self.actions: dict[str, tuple[Any, Field]] = {}
        self._options = options
        self._spellings = {"help": "--help"}
        for field in dataclasses.fields(options):
            self._add(self.parser, field, [field.name])
        groups: dict[str, Any] = {}
        for key, field in FIELDS.items():
            if key.startswith(keys):
                section = key.split(".")[0]
                groups[section] = groups.get(section) or self.parser.add_argument_group(section)
                self._add(groups[section], field, [*SHORT_NAMES.get(key, ()), key])

    def _add(self, group: Any, field: Field, names: list[str]) -> None:
        flags = ["--" + (name if "." in name else name.replace("_", "-")) for name in names]
        kind: dict[str, Any] = {"dest": names[-1].replace(".", "_"), "metavar": "X"}
        if field.name == _POSITIONAL:
            flags, kind = names, {"nargs": "*", "metavar": "RUN"}
        else:
            self._spellings |= dict(zip(names, flags, strict=True))
            if is_list(field):
                kind |= {"nargs": "+", "action": "extend"}
            elif is_switch(field):
                kind |= {"nargs": "?", "const": "true"}
        text = help_text(field).replace("%", "%%")
        action = group.add_argument(*flags, default=argparse.SUPPRESS, help=text, **kind)
        self.actions[action.dest] = action, field

    def parse(self, words: Sequence[str]) -> Arguments:
        own, settings = {}, list[Entry]()
        for dest, value in self.parser.parse_args(self._respell(words), env=False).items():
            action, field = self.actions[dest]
            flag = next(iter(action.option_strings), dest)
            if flag in _VERBATIM:
                own[dest] = tuple(value) if is_list(field) else value
            elif field in dataclasses.fields(self._options):
                own[dest] = convert(field, value, flag)
            elif field.name == "init_args":
                settings += _argument_entries(flag, value)
            else:
                settings.append(Entry(flag, value))
        return Arguments(self._options(**own), make_layer(settings))

    def _respell(self, words: Sequence[str]) -> list[str]:
        """Gives each flag its declared spelling, and attaches values that look like flags."""
        result: list[str] = []
        remaining = iter(words)
        for word in remaining:
            name, equals, value = word.partition("=")
            previous = result[-1] if result else ""
            if previous in _VERBATIM or (previous and word[:1] == "-" and word[1:2].isdigit()):
                result[-1] += f"={word}"
            elif word.startswith("--") and " " not in name:
                setting, argument = split_argument(name)
                flag = self._declared_spelling(setting)
                if flag == "--config" and flag in (given.partition("=")[0] for given in result):
                    raise ConfigError("Give --config once, and the rest as flags.")
                if argument and not equals and (value := next(remaining, "--")).startswith("--"):
                    raise ConfigError(f"{name} needs a value.")
                result.append(f"{flag}={argument}={value}" if argument else flag + equals + value)
            else:
                result.append(word)
        return result

    def _declared_spelling(self, flag: str) -> str:
        if normalise(flag) not in self._spellings:
            hint = did_you_mean("--" + flag[2:].replace("_", "-"), self._spellings.values())
            hint = hint or f" See `{self.parser.prog} --help`."
            raise ConfigError(f"{self.parser.prog} has no flag {flag}.{hint}")
        return self._spellings[normalise(flag)]


def _argument_entries(flag: str, items: list[str]) -> Iterator[Entry]:
    """Each item is NAME=VALUE, which is how `--model.init_args.NAME VALUE` arrives, or JSON."""
    for item in items:
        name, equals, value = item.partition("=")
        yield Entry(f"{flag}.{name}", value) if equals and "{" not in name else Entry(flag, item)


def completion_script(commands: dict[str, Flags], shell: str) -> str:
    if shell not in _SHELLS:
        raise ConfigError(f"--print-completion takes one of {', '.join(_SHELLS)}.")
    require_extra("shtab", "--print-completion", "completion")
    parser = ArgumentParser(prog="mindtrain")
    subcommands = parser.add_subcommands()
    for name, flags in commands.items():
        for action, field in flags.actions.values():
            # Parsing takes synonyms too, so only completion is limited to the choices.
            action.choices = choices(field) or None
            if field.metadata["path"]:
                action.complete = "file"
        subcommands.add_subcommand(name, flags.parser, help=flags.parser.description)
    return parser.get_completion_script(f"shtab-{shell}")


def help_text(field: Field) -> str:
    text = field.metadata["help"]
    if choices(field) and field.name not in ("amp", "use_wandb"):
        text += f" [{', '.join(map(str, choices(field)))}]"
    if "default" not in text and field.default not in (None, (), "") and field.default is not False:
        shown = f"{field.default:g}" if isinstance(field.default, float) else field.default
        text += f"; default: {shown}"
    return text
