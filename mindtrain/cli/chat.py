"""The command that talks to a saved model."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.cli.command import WithTemplate
from mindtrain.cli.inference import (
    GeneratingModel,
    encode_prompts,
    length_remarks,
    read_prompt_lines,
)
from mindtrain.cli.minimind_flags import MiniMindFlags
from mindtrain.config.parser import Settings
from mindtrain.console import say
from mindtrain.errors import ConfigError, DataError
from mindtrain.fields import setting
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.streams import typed_text

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import ModelSource
    from mindtrain.data.chat.conversations import Message
    from mindtrain.generation.engine import Engine
    from mindtrain.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Chat(MiniMindFlags, WithTemplate, GeneratingModel):
    summary = "Talk to a model in the terminal, or have it answer prompts."
    max_new_tokens: int = setting(512, "the most tokens in an answer", at_least=1)
    system: str | None = setting(None, "a system message")
    think: bool | None = setting(None, "reason first, where the template has such a switch")
    context: int | None = setting(
        None, "tokens to keep; default: the length that the model was trained on", at_least=8
    )
    prompt: tuple[str, ...] = setting((), "answer this and leave; repeat it for several turns")
    prompts_file: str | None = setting(
        None, "answer each of its lines, or each record's prompt, in a new conversation", path=True
    )
    batch_size: int = setting(16, "prompts of that file at a time", at_least=1)
    raw: bool = setting(False, "continue each line as plain text, as `generate` does")
    tools: tuple[str, ...] = setting(
        (), "functions that the model may call: FILE.py:FUNCTION, or FILE.py for all", path=True
    )
    max_turns: int = setting(
        PolicyConfig.max_turns, "its turns in one answer, with tools", at_least=1
    )
    call_timeout: float = setting(PolicyConfig.call_timeout, "seconds for a tool's call", above=0)

    def unused_flags(self) -> Iterator[tuple[str, object, str]]:
        yield from super().unused_flags()
        yield "batch_size", not self.prompts_file, "add --prompts-file"
        yield "max_turns call_timeout", not self.tools, "add --tools"
        yield "show_speed historys", self.prompts_file, "each prompt is answered by itself"
        yield "context historys", self.raw, "--raw keeps no conversation"

    def run(self, settings: Settings) -> dict[str, Any]:
        return replace(self, **self.in_our_flags())._converse()

    def _converse(self) -> dict[str, Any]:
        if self.raw and (self.system or self.think or self.tools):
            raise ConfigError(
                "--raw uses no chat template. Leave out --system, --think and --tools."
            )
        if self.prompts_file and (self.prompt or self.raw or self.tools):
            raise ConfigError(
                "--prompts-file goes without --prompt, --raw and --tools. Leave one out."
            )
        from mindtrain.data.chat.tools import Toolbox

        asked = _read_conversations(self.prompts_file) if self.prompts_file else []
        toolbox = Toolbox(self.tools, self.call_timeout) if self.tools else None
        source, tokenizer = self.open()
        from mindtrain.generation.chat import Chat as Conversation

        shape = source.model_config
        if (self.context or 0) > shape.max_positions:
            raise ConfigError(f"This model takes {shape.max_positions:,} tokens. Lower --context.")
        if not (tokenizer.chat_template or self.raw):
            say("This model was not trained to chat, and may ramble. Use `fit --objective sft`.")
        context = shape.max_positions + 1 if self.raw else self.context or shape.reach
        if asked:
            return self._answer_all(asked, source, tokenizer, context)
        engine = self.engine(source, tokenizer, 1, context)
        chat = Conversation(engine, self.sampling, self.system, self.think, toolbox, self.max_turns)
        replies = []
        for line in self.prompt or _lines():
            if line == "/clear" and not self.prompt:
                chat.history = []
                continue
            if self.historys is not None:  # Whole exchanges are kept.
                chat.keep_last(self.historys // 2)
            began = time.perf_counter()
            try:
                pieces = self._continue(engine, source, line) if self.raw else chat.reply(line)
                replies.append(_print_as_it_comes(pieces))
                if self.show_speed:
                    count = len(tokenizer.encode(replies[-1]))
                    say(f"{count / (time.perf_counter() - began):.1f} tokens/s")
            except DataError as error:
                if self.prompt:
                    raise
                say(str(error))
        return {"replies": replies}

    def _answer_all(
        self,
        asked: "list[list[Message]]",
        source: "ModelSource",
        tokenizer: "Tokenizer",
        context: int,
    ) -> dict[str, Any]:
        from mindtrain.generation.answers import chat_requests

        opening = [{"role": "system", "content": self.system}] if self.system else []
        whole = [turns if turns[0]["role"] == "system" else opening + turns for turns in asked]
        requests = chat_requests(tokenizer, whole, self.sampling, self.think)
        lengths = [len(request.prompt) for request in requests]
        if (longest := max(lengths)) >= context:
            raise DataError(
                f"Prompt {lengths.index(longest) + 1} of {self.prompts_file} has {longest:,} "
                f"tokens, and the context is {context:,}. Shorten it, or raise --context."
            )
        sizes = min(self.batch_size, len(asked)), min(context, longest + self.max_new_tokens)
        results, cut = [], 0
        for turns, made in zip(
            asked, self.engine(source, tokenizer, *sizes).run(requests), strict=True
        ):
            results.append({"prompt": turns[-1]["content"], "reply": made.text})
            cut += made.finish == "length"
            if not self.json:
                print(f"> {turns[-1]['content']}\n{made.text}\n", flush=True)
        if cut:
            say(f"{cut:,} answer(s) were cut off. See --max-new-tokens and --context.")
        return {"replies": [result["reply"] for result in results], "results": results}

    def _continue(self, engine: "Engine", source: "ModelSource", text: str) -> Iterator[str]:
        from mindtrain.generation.request import Request

        made, pieces = engine.stream(
            Request(encode_prompts([text], source, engine.tokenizer)[0], self.sampling)
        )
        yield from pieces
        for remark in length_remarks(made, engine):
            say(f"\n{remark}")


def _read_conversations(name: str) -> "list[list[Message]]":
    """Any file that `fit` takes will do: a record's own last reply is left out."""
    from mindtrain.data.chat.prompts import read_prompts
    from mindtrain.data.config import DataConfig
    from mindtrain.data.formats.readers import holds_records
    from mindtrain.data.storage.shards import SourceRecord

    if not holds_records(Path(name)):
        return [[{"role": "user", "content": line}] for line in read_prompt_lines(name)]
    stats = SourceRecord()
    try:
        asked = [note["messages"] for _, (_, note) in read_prompts(Path(name), DataConfig(), stats)]
    except DataError as error:  # The readers' cures are flags that only `fit` has.
        sentences = [s for s in re.split(r"(?<=\.) ", str(error)) if "--" not in s]
        cause = " ".join(sentences) or f"{name} cannot be read."
        raise DataError(f"{cause} Give UTF-8 records with a `prompt`, or a .txt file.") from None
    if count := sum(stats.skipped.values()):
        say(f"Left out {count:,} record(s) of {name} with an empty prompt.")
    if not asked:
        raise DataError(f"{name} holds no prompt. Give records with a `prompt`, or a .txt file.")
    return asked


def _print_as_it_comes(pieces: Iterator[str]) -> str:
    text = ""
    with suppress(KeyboardInterrupt), closing(pieces):  # type: ignore[type-var]
        for piece in pieces:
            text += piece
            print(piece, end="", flush=True)
    print(flush=True)
    return text


def _lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  # It lets the user edit a line.
        say("/clear forgets the conversation, Ctrl-C stops an answer, and /exit leaves.")
    while True:
        try:
            typed = input("> " if is_terminal else "")
            line = typed_text(typed, sys.stdin.encoding).removeprefix("\ufeff").strip()
        except DataError as error:
            say(str(error))
            continue
        except EOFError:
            return
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line
