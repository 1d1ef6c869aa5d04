"""Chooses the command, prints its result, and turns errors into messages."""

import argparse
import io
import json
import os
import re
import shlex
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Any

from jsonargparse import ArgumentParser

from mindtrain import __version__
from mindtrain.backends.launcher import Launch, prefer_expandable_segments
from mindtrain.backends.schedulers import adopt_scheduler_variables
from mindtrain.cli.chat import Chat
from mindtrain.cli.command import Command
from mindtrain.cli.evaluation import Eval
from mindtrain.cli.inference import Generate
from mindtrain.cli.overview import short_help
from mindtrain.cli.results import Export, Report
from mindtrain.cli.serving import Serve, Ui
from mindtrain.cli.training import Fit, Plan, Prepare, Tokenizer, Verify
from mindtrain.config import tuned
from mindtrain.config.schema import CONFIG_FIELDS, Config
from mindtrain.console import say
from mindtrain.errors import (
    ConfigError,
    MindtrainError,
    NothingFitsError,
    did_you_mean,
    require_extra,
    why_disk_is_full,
)
from mindtrain.fields import choices
from mindtrain.redaction import redact
from mindtrain.streams import (
    PrintableStream,
    discard,
    printable,
    reopen_closed_streams,
    surviving_lost_output,
    tolerate_any_encoding,
)
from mindtrain.tracking.metrics_file import json_line

COMMANDS: dict[str, type[Command]] = {
    command.__name__.lower(): command
    for command in (
        *(Fit, Prepare, Tokenizer, Plan, Verify),
        *(Eval, Generate, Chat, Serve, Ui, Export, Report),
    )
}
_SHELLS = ("bash", "zsh", "tcsh")
_LOCAL_RANK = re.compile(r"--local[-_]rank=\d+")


def main(argv: Sequence[str] | None = None) -> int:
    reopen_closed_streams()
    tolerate_any_encoding()
    # DeepSpeed's launcher adds this flag. The same number is in the environment.
    words = [w for w in (sys.argv[1:] if argv is None else argv) if not _LOCAL_RANK.fullmatch(w)]
    prefer_expandable_segments()
    if words[:1] not in (["fit"], ["verify"]):  # As tasks of srun, the others each work alone.
        return _run(words, Launch.detect())
    with suppress(ConfigError):  # The run tries again, and reports it.
        adopt_scheduler_variables()
    with surviving_lost_output():
        return _run(words, Launch.detect())


def _run(words: list[str], launch: Launch) -> int:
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
        try:
            return _dispatch(words, launch)
        finally:
            _flush_output()
    except MindtrainError as error:
        # The ranks of a node have the same settings, and so the same mistakes in them.
        repeated = launch.local_rank > 0 and isinstance(error, ConfigError)
        if launch.rank == 0 or not (error.on_every_rank or repeated):
            _print_error(f"error: {error}{_amended_command(error, words, launch)}", launch)
        return 2 if isinstance(error, ConfigError) else 1
    except BrokenPipeError:
        return 141
    except Exception as error:
        path = getattr(error, "filename", None) if isinstance(error, OSError) else None
        if reason := why_disk_is_full(error):
            cure = "Make room, then run it again"
            cure += " with --resume. No checkpoint is damaged." if words[:1] == ["fit"] else "."
            _print_error(f"error: Cannot write {path or 'the output'}: {reason}. {cure}", launch)
        elif isinstance(error, OSError) and path:
            _print_error(f"error: {path}: {error.strerror}.", launch)
        else:
            raise
        return 1
    except KeyboardInterrupt:
        _print_error("Interrupted.", launch)
        return 130


def _flush_output() -> None:
    """At the exit, Python would report a failure in its own words, and change the status."""
    try:
        sys.stdout.flush()
    except OSError:
        discard(sys.stdout)
        raise


def _amended_command(error: MindtrainError, words: list[str], launch: Launch) -> str:
    if not (isinstance(error, NothingFitsError) and error.flags):
        return ""
    return f"\nThe cheapest, as a command:\n  {launch.program} {shlex.join(words)} {error.flags}"


def _print_error(text: str, launch: Launch) -> None:
    rank = f"rank {launch.rank}: " if launch.size > 1 else ""
    try:
        print(rank + printable(redact(text)) + "\n", end="", file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def _dispatch(words: list[str], launch: Launch) -> int:
    name = words[0] if words else "--help"
    if name in ("-h", "--help", "--version"):
        print(__version__ if name == "--version" else _overview())
        return 0
    if name.replace("_", "-").partition("=")[0] == "--print-completion":
        print(_completion_script(name.partition("=")[2] or " ".join(words[1:])))
        return 0
    if name not in COMMANDS:
        raise ConfigError(
            f"There is no command {name}.{did_you_mean(name, COMMANDS)} "
            f"The commands are {', '.join(COMMANDS)}."
        )
    if COMMANDS[name].parser().asks_for_help(words[1:]):
        short = "--help-all" not in words and short_help(name, COMMANDS[name].summary)
        print(short or COMMANDS[name].parser().format_help().rstrip())
        return 0
    command, settings = COMMANDS[name].parse(words[1:])
    text_output: Any = io.StringIO() if launch.rank else sys.stderr if command.json else sys.stdout
    if text_output.isatty() or not command.writes_text:
        text_output = PrintableStream(text_output)
    with redirect_stdout(text_output):
        if getattr(command, "print_config", False):
            result = _print_config(command.resolve(settings), command.json)
        else:
            command.report_unused()
            result = command.run(settings)
    if command.json and launch.rank == 0:
        sys.stdout.write(json_line(result))
    return 0 if result.get("ok", True) and not result.get("diverged") else 1


def _print_config(config: Config, as_json: bool) -> Any:
    # A user's objective may have its own default rate, and printing imports no code.
    has_own_rate = config.has_default_lr and config.components.objective
    omit: tuple[str, ...] = ("optim.lr",) if has_own_rate else ()
    if config.train.train_for and not config.train.rationale:  # They are yet to be chosen.
        omit = tuple(CONFIG_FIELDS.keys() - config.given)
    elif tuned.follows_rules(config) and not config.checkpoint.resume:
        say("These are the rules for plentiful text. fit adapts those that you have not set.")
    if not as_json:
        # Config files are UTF-8, so output in another encoding uses YAML's escapes.
        is_utf8 = sys.stdout.encoding == "utf-8"
        sys.stdout.write(config.dump("utf8_yaml" if is_utf8 else "ascii_yaml", omit))
    return json.loads(config.dump("json", omit))


def _completion_script(shell: str) -> str:
    if shell not in _SHELLS:
        raise ConfigError(f"--print-completion takes one of {', '.join(_SHELLS)}.")
    require_extra("shtab", "--print-completion", "completion")
    top = ArgumentParser(prog="mindtrain", formatter_class=argparse.HelpFormatter)
    subcommands = top.add_subcommands()
    for name, command in COMMANDS.items():
        parser = command.parser()
        for key, field in parser.fields.items():
            # Parsing takes synonyms too, so only completion is limited to the choices.
            if choices(field):
                parser.arguments[key].choices = choices(field)
            else:
                parser.arguments[key].complete = "file" if field.metadata["path"] else {}
        subcommands.add_subcommand(name, parser, help=command.summary)
    Command.parser.cache_clear()  # Making the script leaves these parsers unfit for parsing.
    return top.get_completion_script(f"shtab-{shell}")


def _overview() -> str:
    commands = "\n".join(f"  {name:<11}{command.summary}" for name, command in COMMANDS.items())
    return (
        f"usage: mindtrain COMMAND [flags]\n\n{commands}\n\nEach command has its own --help. "
        "`mindtrain --print-completion bash` prints a script for tab completion."
    )
