"""The commands that run a saved model: eval, generate and chat."""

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
from mindtrain.config.resolve import section, with_absolute_paths
from mindtrain.config.schema import Config, ModelSection
from mindtrain.console import say, typed_text
from mindtrain.data.config import DataConfig
from mindtrain.errors import ConfigError, DataError
from mindtrain.evaluation.config import TASKS
from mindtrain.fields import setting
from mindtrain.generation.config import SamplingConfig

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import ModelSource
    from mindtrain.model.gpt import GPT
    from mindtrain.tokenizer.base import Tokenizer

_LONGEST_DEFAULT_ROW = 8192
_READING = (
    "paths text_field token_dtype encoding skip_bad_records parse_control_tokens max_seq_len "
    "add_bos cache_dir"
)


@dataclass(frozen=True)
class RunningModel(FromCheckpoint):
    device: str = setting("auto", "cuda, cuda:N, mps or cpu")
    rope_scaling: float | None = setting(
        None, "stretch the trained length so many times, by YaRN", above=1
    )

    def load(self, precision: str = "fp32") -> "tuple[GPT, Tokenizer]":
        source, tokenizer = self.open()
        return self.load_model(source, precision), tokenizer

    def load_model(self, source: "ModelSource", precision: str = "fp32") -> "GPT":
        from mindtrain.backends.registry import load_for_inference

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
        return load_for_inference(source, self.device, precision)


@dataclass(frozen=True)
class GeneratingModel(SamplingConfig, RunningModel):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "of the weights; auto: bf16 on a CUDA card from Ampere on, else fp32"
    )
    greedy: bool = setting(False, "the same as --temperature 0")

    @property
    def sampling(self) -> SamplingConfig:
        return replace(self, temperature=0) if self.greedy else self


@dataclass(frozen=True)
class Eval(RunningModel):
    summary = "Score a model on a text, or on a multiple-choice exam."
    keys = tuple(f"data.{name}" for name in _READING.split())
    task: Literal[("text", *TASKS)] = setting(  # type: ignore[valid-type]
        "text", "a multiple-choice exam, in place of the loss on a text"
    )
    shots: int = setting(0, "solved questions to show before each one", at_least=0)
    batch_size: int = setting(8, "rows at a time", at_least=1)
    limit: int | None = setting(
        None, "score the first N rows or questions; default: all", at_least=1
    )

    def run(self, settings: Settings) -> dict[str, Any]:
        given = section({key: with_absolute_paths(key, v) for key, v in settings.items()}, "data")
        if not given.get("paths"):
            raise ConfigError("Name the text or the exam to score: --data FILE.")
        if self.task == "text" and self.shots:
            raise ConfigError("--shots is for an exam. Add --task.")
        return self._score_text(given) if self.task == "text" else self._score_task(given)

    def _score_text(self, given: dict[str, Any]) -> dict[str, Any]:
        source, tokenizer = self.open()
        import torch

        from mindtrain.backends.world import World
        from mindtrain.checkpoint.reading import Checkpoint
        from mindtrain.data.prepare import Corpus
        from mindtrain.evaluation.held_out import held_out_scores
        from mindtrain.model.gpt_spec import gpt_spec
        from mindtrain.objectives.base import Pretraining
        from mindtrain.objectives.loss import Loss

        if isinstance(source, Checkpoint):  # The score is then comparable with the run's own.
            given.setdefault("add_bos", source.manifest.settings["data"].get("add_bos", False))
        model = self.load_model(source)
        length = model.config.trained_length or model.config.max_positions
        given.setdefault("max_seq_len", min(length, _LONGEST_DEFAULT_ROW))
        config = Config(ModelSection(**vars(model.config)), DataConfig(**given))
        rows = Corpus(config.data).prepare(tokenizer, hold_out=False).train
        world, loss = World(model.embedding.device), Loss(Pretraining(), gpt_spec(model.config))
        with torch.no_grad():
            scores = held_out_scores(
                model, loss, rows, tokenizer, world, self.batch_size, self.limit
            )
        print(
            f"loss {scores['loss']:.4f}  perplexity {scores['perplexity']:,.1f}  "
            f"{scores['bpb']:.3f} bits per byte  on {scores['tokens']:,} tokens, "
            f"in rows of {rows.length:,}"
        )
        return scores

    def _score_task(self, given: dict[str, Any]) -> dict[str, Any]:
        from mindtrain.evaluation.exams import read_exam

        questions = read_exam(self.task, DataConfig(**given), self.shots, self.limit)
        model, tokenizer = self.load()
        import torch

        from mindtrain.backends.world import World
        from mindtrain.evaluation.grading import describe, grade
        from mindtrain.evaluation.multiple_choice import log_likelihoods

        world, positions = World(model.embedding.device), model.config.max_positions
        limit, reach = min(given.get("max_seq_len", positions), positions), model.config.reach
        lengths = map(len, tokenizer.encode_batch(question.prompt for question in questions))
        if limit > reach and (count := sum(length > reach for length in lengths)):
            say(
                f"{count:,} prompt(s) are past the {reach:,} tokens that the model is made for, "
                f"which lowers its score. --max-seq-len {reach} cuts their start."
            )
        with torch.no_grad():
            scores = log_likelihoods(
                model, tokenizer, questions, world, limit, 512 * self.batch_size
            )
        result = {"task": self.task, "shots": self.shots} | grade(questions, scores)
        print(describe(result))
        return result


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
        model, tokenizer = self.load(self.precision)
        from mindtrain.data.chat.template import ChatTemplate
        from mindtrain.generation.sampling import Generation

        ends = ChatTemplate(tokenizer).stop_ids
        results, remarks = [], set()
        for start in range(0, len(prompts), self.batch_size):
            batch = prompts[start : start + self.batch_size]
            encoded = [tokenizer.start_ids + ids for ids in tokenizer.encode_batch(batch)]
            generation = Generation(model, tokenizer, encoded, self.sampling, ends)
            if len(prompts) == 1 and not self.json:
                print(prompts[0], end="", flush=True)
                for _, piece in generation.pieces():
                    print(piece, end="", flush=True)
                print()
            else:
                for prompt, made in zip(batch, generation.run(), strict=True):
                    results.append({"prompt": prompt, "text": made.text, "token_ids": made.ids})
                    if not self.json:
                        print(f"--- {len(results)}\n{prompt}{made.text}", flush=True)
            remarks.update(generation.remarks())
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

    def run(self, settings: Settings) -> dict[str, Any]:
        return replace(self, **self.in_our_flags())._converse()

    def _converse(self) -> dict[str, Any]:
        if self.raw and (self.system or self.think):
            raise ConfigError("--raw uses no chat template. Leave out --system and --think.")
        model, tokenizer = self.load(self.precision)
        from mindtrain.generation.chat import Chat as Conversation

        if (self.context or 0) > model.config.max_positions:
            raise ConfigError(
                f"This model takes {model.config.max_positions:,} tokens. Lower --context."
            )
        if not (tokenizer.chat_template or self.raw):
            say("This model was not trained to chat, and may ramble. Use `fit --objective sft`.")
        context = self.context or model.config.reach
        chat = Conversation(model, tokenizer, self.sampling, context, self.system, self.think)
        replies = []
        for line in self.prompt or _lines():
            if line == "/clear" and not self.prompt:
                chat.history = []
                continue
            if self.historys is not None:  # Whole exchanges are kept.
                chat.history = chat.history[max(0, len(chat.history) - self.historys // 2 * 2) :]
            began = time.perf_counter()
            try:
                pieces = self._continue(model, tokenizer, line) if self.raw else chat.reply(line)
                replies.append(_print_as_it_comes(pieces))
                if self.show_speed:
                    count = len(tokenizer.encode(replies[-1]))
                    say(f"{count / (time.perf_counter() - began):.1f} tokens/s")
            except DataError as error:
                if self.prompt:
                    raise
                say(str(error))
        return {"replies": replies}

    def _continue(self, model: "GPT", tokenizer: "Tokenizer", text: str) -> Iterator[str]:
        from mindtrain.generation.sampling import Generation

        ids = tokenizer.start_ids + tokenizer.encode(text)
        generation = Generation(model, tokenizer, [ids], self.sampling, [])
        yield from (piece for _, piece in generation.pieces())
        for remark in generation.remarks():
            say(f"\n{remark}")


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
