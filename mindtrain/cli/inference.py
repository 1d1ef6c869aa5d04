"""The commands that write with a saved model: generate and chat."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mindtrain.cli.command import FromCheckpoint, WithTemplate
from mindtrain.cli.minimind_flags import MiniMindFlags
from mindtrain.config.parser import Settings
from mindtrain.console import say, typed_text
from mindtrain.errors import ConfigError, DataError
from mindtrain.fields import setting
from mindtrain.generation.config import EngineConfig, SamplingConfig
from mindtrain.objectives.policy_config import PolicyConfig

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import ModelSource
    from mindtrain.generation.engine import Engine
    from mindtrain.generation.loading import Loader
    from mindtrain.generation.request import Completion
    from mindtrain.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class RunningModel(FromCheckpoint):
    device: str = setting("auto", "cuda, cuda:N, mps or cpu")
    rope_scaling: float | None = setting(
        None, "stretch the trained length so many times, by YaRN", above=1
    )

    def open(self) -> "tuple[ModelSource, Tokenizer]":
        source, tokenizer = super().open()
        return self.stretched(source), tokenizer

    def stretched(self, source: "ModelSource") -> "ModelSource":
        config = source.model_config
        if self.rope_scaling and config.positions != "rope":
            raise ConfigError("This model's positions are learned. Leave out --rope-scaling.")
        if self.rope_scaling:
            length = config.rope_original_length or config.trained_length or config.max_positions
            if config.rope_scaling:
                say(
                    f"YaRN replaces this model's own stretch ({config.rope_type}, "
                    f"{config.rope_scaling:g} times {length:,} tokens)."
                )
            source.model_config = replace(
                config,
                rope_scaling=self.rope_scaling,
                rope_type="yarn",
                rope_original_length=length,
                max_positions=max(config.max_positions, int(length * self.rope_scaling)),
            )
        return source


@dataclass(frozen=True)
class OnEngine(RunningModel):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "of the weights; auto: bf16 on a CUDA card from Ampere on, else fp32"
    )
    quantize: Literal["none", "int8", "nf4"] = setting(
        "none", "hold the weights in 8 or 4 bits, which saves memory and costs time"
    )
    cuda_graphs: bool = setting(True, "on a CUDA card, replay each step of decoding as one launch")

    def loader(self) -> "Loader":
        from mindtrain.generation.loading import Loader

        return Loader(self.device, self.precision, self.quantize)

    def engine(
        self, source: "ModelSource", tokenizer: "Tokenizer", max_batch: int, context: int
    ) -> "Engine":
        from mindtrain.generation.engine import Engine

        config = EngineConfig(max_batch, context, cuda_graphs=self.cuda_graphs)
        return Engine(self.loader().load(source), tokenizer, config)


@dataclass(frozen=True)
class GeneratingModel(SamplingConfig, OnEngine):
    greedy: bool = setting(False, "the same as --temperature 0")

    @property
    def sampling(self) -> SamplingConfig:
        return replace(self, temperature=0) if self.greedy else self


@dataclass(frozen=True)
class Generate(GeneratingModel):
    summary = "Continue one prompt or several."
    prompt: tuple[str, ...] = setting(
        (), "the text to continue; repeat it for several; default: start a new document"
    )
    prompts_file: str | None = setting(None, "a text file with a prompt on each line", path=True)
    batch_size: int = setting(16, "prompts at a time", at_least=1)

    def run(self, settings: Settings) -> dict[str, Any]:
        prompts = [*self.prompt, *_read_prompts(self.prompts_file)] or [""]
        source, tokenizer = self.open()
        from mindtrain.data.chat.template import ChatTemplate
        from mindtrain.generation.request import Request

        ends, sampling = ChatTemplate(tokenizer).stop_ids, self.sampling
        requests = [Request(ids, sampling, ends) for ids in _encode(prompts, source, tokenizer)]
        context = max(1, *(len(request.prompt) for request in requests)) + self.max_new_tokens
        engine = self.engine(source, tokenizer, min(self.batch_size, len(prompts)), context)
        results, remarks = [], set[str]()
        if len(prompts) == 1 and not self.json:
            print(prompts[0], end="", flush=True)
            made, pieces = engine.stream(requests[0])
            for piece in pieces:
                print(piece, end="", flush=True)
            print()
            remarks.update(_remarks(made, engine))
        else:
            for prompt, made in zip(prompts, engine.run(requests), strict=True):
                results.append({"prompt": prompt, "text": made.text, "token_ids": made.ids})
                if not self.json:
                    print(f"--- {len(results)}\n{prompt}{made.text}", flush=True)
                remarks.update(_remarks(made, engine))
        for remark in sorted(remarks):
            say(remark)
        first = {key: results[0][key] for key in ("text", "token_ids")} if results else {}
        return first | ({"results": results} if len(results) > 1 else {})


@dataclass(frozen=True)
class Chat(MiniMindFlags, WithTemplate, GeneratingModel):
    summary = "Talk to a model in the terminal."
    max_new_tokens: int = setting(512, "the most tokens in an answer", at_least=1)
    system: str | None = setting(None, "a system message")
    think: bool | None = setting(None, "reason first, where the template has such a switch")
    context: int | None = setting(
        None, "tokens to keep; default: the length that the model was trained on", at_least=8
    )
    prompt: tuple[str, ...] = setting((), "answer this and leave; repeat it for several turns")
    raw: bool = setting(False, "continue each line as plain text, as `generate` does")
    tools: tuple[str, ...] = setting(
        (), "functions that the model may call: FILE.py:FUNCTION, or FILE.py for all", path=True
    )
    max_turns: int = setting(
        PolicyConfig.max_turns, "its turns in one answer, with tools", at_least=1
    )
    call_timeout: float = setting(PolicyConfig.call_timeout, "seconds for a tool's call", above=0)

    def run(self, settings: Settings) -> dict[str, Any]:
        return replace(self, **self.in_our_flags())._converse()

    def _converse(self) -> dict[str, Any]:
        if self.raw and (self.system or self.think or self.tools):
            raise ConfigError(
                "--raw uses no chat template. Leave out --system, --think and --tools."
            )
        from mindtrain.data.chat.tools import Toolbox

        toolbox = Toolbox(self.tools, self.call_timeout) if self.tools else None
        source, tokenizer = self.open()
        from mindtrain.generation.chat import Chat as Conversation

        shape = source.model_config
        if (self.context or 0) > shape.max_positions:
            raise ConfigError(f"This model takes {shape.max_positions:,} tokens. Lower --context.")
        if not (tokenizer.chat_template or self.raw):
            say("This model was not trained to chat, and may ramble. Use `fit --objective sft`.")
        context = shape.max_positions + 1 if self.raw else self.context or shape.reach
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

    def _continue(self, engine: "Engine", source: "ModelSource", text: str) -> Iterator[str]:
        from mindtrain.generation.request import Request

        made, pieces = engine.stream(
            Request(_encode([text], source, engine.tokenizer)[0], self.sampling)
        )
        yield from pieces
        for remark in _remarks(made, engine):
            say(f"\n{remark}")


def _encode(prompts: list[str], source: "ModelSource", tokenizer: "Tokenizer") -> list[list[int]]:
    encoded = [tokenizer.start_ids + ids for ids in tokenizer.encode_batch(prompts)]
    longest, config = max(map(len, encoded)), source.model_config
    if longest > config.max_positions:
        raise ConfigError(
            f"The prompt has {longest:,} tokens; this model takes {config.max_positions:,}. "
            + (
                "Shorten it, or raise --rope-scaling."
                if config.positions == "rope"
                else "Shorten it."
            )
        )
    return encoded


def _remarks(made: "Completion", engine: "Engine") -> Iterator[str]:
    """Warns of a text that went past the length that the model, or the memory, can handle."""
    length, config = len(made.tokens), engine.model.config
    if length > config.max_positions:
        yield f"Stopped at this model's limit of {config.max_positions:,} positions."
        return
    if made.finish == "length" and len(made.ids) < made.request.sampling.max_new_tokens:
        yield f"Stopped at {length:,} tokens, as the memory holds no larger KV cache."
    if config.positions == "rope" and length > config.reach:
        yield (
            f"That went past the {config.reach:,} tokens that the model is made for, where its "
            "text gets worse. --rope-scaling 4 stretches the trained length fourfold, by YaRN."
        )


def _print_as_it_comes(pieces: Iterator[str]) -> str:
    text = ""
    with suppress(KeyboardInterrupt), closing(pieces):  # type: ignore[type-var]
        for piece in pieces:
            text += piece
            print(piece, end="", flush=True)
    print(flush=True)
    return text


def _read_prompts(file: str | None) -> list[str]:
    if file is None:
        return []
    from mindtrain.data.formats.decoding import read_chunks

    prompts = [line for line in "".join(read_chunks(Path(file), None)).split("\n") if line.strip()]
    if not prompts:
        raise ConfigError(f"{file} holds no prompt. Write one on each line.")
    return prompts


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
