"""mindtrain chat"""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import GeneratingModel
from mindtrain.console import say
from mindtrain.errors import ConfigError, DataError
from mindtrain.fields import setting
from mindtrain.generation.config import SamplingConfig

SETTINGS = ()


@dataclass(frozen=True)
class Options(SamplingConfig, GeneratingModel):
    max_new_tokens: int = setting(512, "the most tokens in an answer", at_least=1)
    system: str | None = setting(None, "a system message")
    think: bool | None = setting(None, "reason first, where the template has such a switch")
    context: int | None = setting(
        None, "tokens to keep; default: the length that the model was trained on", at_least=8
    )


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    model, tokenizer = options.load(options.precision)
    from mindtrain.generation.chat import Chat

    if (options.context or 0) > model.config.max_positions:
        raise ConfigError(f"This model takes {model.config.max_positions:,}. Lower --context.")
    if not tokenizer.chat_template:
        say("This model was not trained to chat, and may ramble. `fit --objective sft` does that.")
    chat = Chat(
        model,
        tokenizer,
        options,
        options.context or model.config.reach,
        options.system,
        options.think,
    )
    replies = []
    for line in _lines():
        if line == "/clear":
            chat.history = []
            continue
        try:
            with suppress(KeyboardInterrupt), closing(chat.reply(line)) as pieces:  # type: ignore[type-var]
                for piece in pieces:
                    print(piece, end="", flush=True)
        except DataError as error:
            say(str(error))
            continue
        print(flush=True)
        replies += [message["content"] for message in chat.history[-1:]]
    return {"replies": replies}


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # It lets the user edit a line.
        say("/clear forgets the conversation, Ctrl-C stops an answer, and Ctrl-D or /exit leaves.")
    with suppress(EOFError):
        while (line := input("> " if is_terminal else "").strip()) not in ("/exit", "/quit"):
            if line:
                yield line
