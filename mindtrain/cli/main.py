"""Choosing the command, printing its result, and turning errors into messages."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from mindtrain import __version__
from mindtrain.cli.flags import Flags
from mindtrain.errors import ConfigError, MindtrainError, did_you_mean
from mindtrain.tracking.metrics_file import json_line

# Each is a module here with Options, SETTINGS and run(). None imports torch until it runs.
COMMANDS = {
    "fit": "Train a model: tokenizer, shards, training and checkpoints.",
    "prepare": "Tokenize the data, and report on it.",
    "tokenizer": "Train a SentencePiece tokenizer.",
    "eval": "Measure a model's loss on a text.",
    "generate": "Continue a prompt.",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except MindtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:
        return 141
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: {error.filename}: {error.strerror}.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def _dispatch(words: list[str]) -> int:
    name = words[0] if words else "--help"
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return 0
    if name not in COMMANDS:
        raise ConfigError(
            f"There is no command {name}.{did_you_mean(name, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    command = importlib.import_module(f"mindtrain.cli.{name}")
    arguments = Flags(name, COMMANDS[name], command.Options, command.SETTINGS).parse(words[1:])
    if not arguments.options.json:
        command.run(arguments)
        return 0
    with redirect_stdout(sys.stderr):
        result = command.run(arguments)
    sys.stdout.write(json_line(result))
    return 0


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return f"usage: mindtrain COMMAND [flags]\n\n{commands}\n\nEach command has its own --help."
