"""What commands share. A command is a dataclass of its own flags, with a `run` method."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, ClassVar

from mindtrain.config.parser import Settings, SettingsParser, is_positional
from mindtrain.config.resolve import INPUT_FIELDS, resolve
from mindtrain.config.schema import Config
from mindtrain.config.unused import say_unused
from mindtrain.errors import ConfigError
from mindtrain.fields import setting

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import ModelSource
    from mindtrain.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Command:
    summary: ClassVar[str]
    keys: ClassVar[tuple[str, ...]] = ()  # It also takes the settings whose keys start with these.
    own_help: ClassVar[dict[str, str]] = {}  # for those of them that mean something else here
    writes_text: ClassVar[bool] = False  # Its output is a model's, which a pipe must get as it is.
    json: bool = setting(False, "print the result as one JSON object")

    def run(self, settings: Settings) -> dict[str, Any]:
        """Returns what --json prints. Nothing imports torch before this, so --help is quick."""
        raise NotImplementedError

    def unused_flags(self) -> Iterator[tuple[str, object, str]]:
        """Yields some of its own flags, whether they have no effect, and why."""
        yield from ()

    def report_unused(self) -> None:
        for names, is_unused, reason in self.unused_flags():
            changed = [n for n in names.split() if getattr(self, n) != getattr(type(self), n)]
            if is_unused and changed:
                say_unused(changed, f": {reason}")

    @classmethod
    @functools.cache
    def parser(cls) -> SettingsParser:
        in_order = sorted(fields(cls), key=lambda f: f.metadata["help"].startswith("MiniMind's"))
        name, own = cls.__name__.lower(), {field.name: field for field in in_order}
        has_folders = any(map(is_positional, own.values()))
        parser = SettingsParser(
            own | {key: field for key, field in INPUT_FIELDS.items() if key.startswith(cls.keys)},
            prog=f"mindtrain {name}",
            usage="%(prog)s [flags] RUN..." if has_folders else "%(prog)s [flags]",
            description=cls.summary,
            epilog="Dashes and underscores are both accepted. A switch works bare, or with true, "
            "false, 1 or 0.",
        )
        for key, text in cls.own_help.items():
            parser.arguments[key].help = text
        return parser

    @classmethod
    def parse(cls, words: list[str]) -> tuple[Any, Settings]:
        """Returns the command with its own flags filled in, and the settings that were given."""
        given = cls.parser().parse_flags(words)
        return cls(**{f.name: given.pop(f.name) for f in fields(cls) if f.name in given}), given


@dataclass(frozen=True)
class FromConfig(Command):
    keys: ClassVar[tuple[str, ...]] = ("",)
    config: str | None = setting(
        None, "a YAML file, or the name of a shipped one; flags win over it", path=True
    )
    print_config: bool = setting(False, "print the resolved config as YAML, and do nothing else")

    def resolve(self, settings: Settings, ranks: int | None = None) -> Config:
        return resolve(self.config, settings, ranks)


@dataclass(frozen=True)
class FromCheckpoint(Command):
    checkpoint: str = setting(
        "",
        "a run or checkpoint, a Hugging Face folder or hub name, or a MiniMind or "
        "train-llm-from-scratch file",
        path=True,
    )
    tokenizer: str | None = setting(None, "default: the checkpoint's own", path=True)

    def open(self) -> "tuple[ModelSource, Tokenizer]":
        if not self.checkpoint:
            raise ConfigError("Name the model: --checkpoint RUN_FOLDER.")
        from mindtrain.interop.sources import open_source

        source = open_source(self.checkpoint)
        source.require_spec()
        return source, source.tokenizer(self.tokenizer)


@dataclass(frozen=True)
class WithTemplate(FromCheckpoint):
    chat_template: str | None = setting(
        None, "in place of its own: a Jinja file, a model that has one, or chatml", path=True
    )

    def open(self) -> "tuple[ModelSource, Tokenizer]":
        source, tokenizer = super().open()
        if not self.chat_template:
            return source, tokenizer
        from mindtrain.training.assembly.vocabulary import with_template_untrained

        source.model_config = replace(source.model_config, is_base=False)
        return source, with_template_untrained(tokenizer, self.chat_template)
