"""Chooses the command, prints its result, and turns errors into messages."""

import errno
import importlib
import io
import os
import re
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import yaml

from mindtrain import __version__
from mindtrain.backends.launcher import Launch, prefer_expandable_segments
from mindtrain.cli.flags import Arguments, Flags, completion_script
from mindtrain.errors import ConfigError, MindtrainError, did_you_mean
from mindtrain.redaction import redact
from mindtrain.tracking.metrics_file import json_line

# Each is a module here with Options, SETTINGS and run(). None imports torch until it runs.
COMMANDS = {
    "fit": "Train a model: tokenizer, shards, training and checkpoints.",
    "prepare": "Tokenize the data, and report on it.",
    "tokenizer": "Train a SentencePiece tokenizer.",
    "plan": "Predict the memory and time of a fit, without a GPU or a model.",
    "verify": "Check that these settings train as a plain single device does.",
    "eval": "Score a model on a text, or on a multiple-choice exam.",
    "generate": "Continue one prompt or several.",
    "chat": "Talk to a model in the terminal.",
    "export": "Write a model for transformers, vLLM, llama.cpp, Ollama, MiniMind or PEFT.",
    "report": "Plot a run, or compare several.",
}
_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")


def main(argv: Sequence[str] | None = None) -> int:
    # DeepSpeed's launcher adds this flag. The same number is in the environment.
    words = [w for w in (sys.argv[1:] if argv is None else argv) if not _LOCAL_RANK.fullmatch(w)]
    launch = Launch.detect()
    prefer_expandable_segments()
    if launch.size == 1:
        return _reporting_errors(words, launch)
    try:
        status = _reporting_errors(words, launch)
    except Exception:
        _print_error(f"failed:\n{traceback.format_exc()}", launch)
        status = 1
    if status:  # A normal exit could wait for ranks that are gone.
        sys.stdout.flush()
        # A launcher ends every rank when one exits, so rank 0 gets time to print its error.
        time.sleep(2 if launch.rank else 0)
        os._exit(status)
    return status


def _reporting_errors(words: list[str], launch: Launch) -> int:
    try:
        return _dispatch(words, launch)
    except MindtrainError as error:
        # The ranks of a node have the same settings, and so the same mistakes in them.
        repeated = launch.local_rank > 0 and isinstance(error, ConfigError)
        if launch.rank == 0 or not (error.on_every_rank or repeated):
            _print_error(f"error: {error}", launch)
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:
        return 141
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if error.filename is None and not full:
            raise
        cure = " Checkpoints are intact: make room, then run again with --resume." if full else ""
        _print_error(f"error: {error.filename or 'writing'}: {error.strerror}.{cure}", launch)
        return 1
    except KeyboardInterrupt:
        _print_error("Interrupted.", launch)
        return 130


def _print_error(text: str, launch: Launch) -> None:
    sys.stderr.write((f"rank {launch.rank}: " if launch.size > 1 else "") + redact(text) + "\n")
    sys.stderr.flush()


def _dispatch(words: list[str], launch: Launch) -> int:
    name = words[0] if words else "--help"
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return 0
    if name.replace("_", "-").partition("=")[0] == "--print-completion":
        shell = name.partition("=")[2] or " ".join(words[1:])
        print(completion_script({command: flags_of(command) for command in COMMANDS}, shell))
        return 0
    if name not in COMMANDS:
        raise ConfigError(
            f"There is no command {name}.{did_you_mean(name, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    arguments = flags_of(name).parse(words[1:])
    run = importlib.import_module(f"mindtrain.cli.{name}").run
    if getattr(arguments.options, "print_config", False):
        run = _print_config
    as_json = arguments.options.json
    prose = io.StringIO() if launch.rank else sys.stderr if as_json else sys.stdout
    with redirect_stdout(prose):
        result = run(arguments)
    if as_json and launch.rank == 0:
        sys.stdout.write(json_line(result))
    return 0 if result.get("ok", True) else 1


def flags_of(name: str) -> Flags:
    command = importlib.import_module(f"mindtrain.cli.{name}")
    return Flags(name, COMMANDS[name], command.Options, command.SETTINGS)


def _print_config(arguments: Arguments) -> dict[str, Any]:
    content = arguments.config().file_content()
    if not arguments.options.json:
        # Config files are UTF-8, so output in another encoding uses YAML's escapes.
        is_utf8 = sys.stdout.encoding == "utf-8"
        yaml.safe_dump(content, sys.stdout, sort_keys=False, allow_unicode=is_utf8)
    return content


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: mindtrain COMMAND [flags]\n\n{commands}\n\nEach command has its own --help. "
        "`mindtrain --print-completion bash` prints a script for tab completion."
    )
