"""What the commands that run a saved model share, and the simplest of them: generate."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from mindtrain.cli.command import FromCheckpoint
from mindtrain.config.parser import Settings
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.fields import setting
from mindtrain.generation.config import EngineConfig, SamplingConfig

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
    writes_text = True
    greedy: bool = setting(False, "the same as --temperature 0")

    def unused_flags(self) -> Iterator[tuple[str, object, str]]:
        is_greedy = self.greedy or not self.temperature
        yield "top_k top_p seed", is_greedy, "the likeliest token is always taken"
        yield "temperature", self.greedy and self.temperature, "--greedy is given"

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

    def unused_flags(self) -> Iterator[tuple[str, object, str]]:
        yield from super().unused_flags()
        yield "batch_size", not (self.prompts_file or self.prompt[1:]), "there is only one prompt"

    def run(self, settings: Settings) -> dict[str, Any]:
        prompts = [*self.prompt, *read_prompt_lines(self.prompts_file)] or [""]
        source, tokenizer = self.open()
        from mindtrain.data.chat.template import ChatTemplate
        from mindtrain.generation.request import Request

        template, sampling = ChatTemplate(tokenizer), self.sampling
        ends = template.stop_ids
        if template.is_in_use and not source.model_config.is_base:
            say(
                "This is a chat model, and `generate` only continues text. To ask it: mindtrain "
                f"chat --checkpoint {shlex.quote(self.checkpoint)} --prompt TEXT (or "
                "--prompts-file FILE)"
            )
        requests = [
            Request(ids, sampling, ends) for ids in encode_prompts(prompts, source, tokenizer)
        ]
        context = max(1, *(len(request.prompt) for request in requests)) + self.max_new_tokens
        engine = self.engine(source, tokenizer, min(self.batch_size, len(prompts)), context)
        results, remarks = [], set[str]()
        if len(prompts) == 1 and not self.json:
            print(prompts[0], end="", flush=True)
            made, pieces = engine.stream(requests[0])
            for piece in pieces:
                print(piece, end="", flush=True)
            print()
            remarks.update(length_remarks(made, engine))
        else:
            for prompt, made in zip(prompts, engine.run(requests), strict=True):
                results.append({"prompt": prompt, "text": made.text, "token_ids": made.ids})
                if not self.json:
                    print(f"--- {len(results)}\n{prompt}{made.text}", flush=True)
                remarks.update(length_remarks(made, engine))
        for remark in sorted(remarks):
            say(remark)
        first = {key: results[0][key] for key in ("text", "token_ids")} if results else {}
        return first | ({"results": results} if len(results) > 1 else {})


def encode_prompts(
    prompts: list[str], source: "ModelSource", tokenizer: "Tokenizer"
) -> list[list[int]]:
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


def length_remarks(made: "Completion", engine: "Engine") -> Iterator[str]:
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
            "text gets worse. Lower --max-new-tokens, or stretch that length by --rope-scaling 4."
        )


def read_prompt_lines(file: str | None) -> list[str]:
    if file is None:
        return []
    from mindtrain.data.formats.decoding import read_chunks

    prompts = [line for line in "".join(read_chunks(Path(file), None)).split("\n") if line.strip()]
    if not prompts:
        raise ConfigError(f"{file} holds no prompt. Write one on each line.")
    return prompts
