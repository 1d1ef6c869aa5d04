"""Flags that several commands share."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import setting

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import ModelSource
    from mindtrain.model.gpt import GPT
    from mindtrain.tokenizer.base import Tokenizer


@dataclass(frozen=True)
class Output:
    json: bool = setting(False, "print the result as one JSON object")


@dataclass(frozen=True)
class FromConfig(Output):
    config: str | None = setting(
        None, "a YAML file, or the name of a shipped one; flags win over it", path=True
    )
    print_config: bool = setting(False, "print the resolved config as YAML, and do nothing else")


@dataclass(frozen=True)
class FromCheckpoint(Output):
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
class RunningModel(FromCheckpoint):
    device: str = setting("auto", "cuda, cuda:N, mps or cpu")
    rope_scaling: float | None = setting(
        None, "stretch the trained length so many times, by YaRN", above=1
    )

    def load(self, precision: str = "fp32") -> "tuple[GPT, Tokenizer]":
        source, tokenizer = self.open()
        from mindtrain.backends.registry import load_for_inference

        config = source.model_config
        if self.rope_scaling and config.positions != "rope":
            raise ConfigError("This model's positions are learned. Leave out --rope-scaling.")
        if self.rope_scaling:
            length = config.rope_original_length or config.trained_length or config.max_positions
            source.model_config = replace(
                config,
                rope_scaling=self.rope_scaling,
                rope_original_length=length,
                max_positions=max(config.max_positions, int(length * self.rope_scaling)),
            )
        return load_for_inference(source, self.device, precision), tokenizer


@dataclass(frozen=True)
class GeneratingModel(RunningModel):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "auto", "of the weights; auto: bf16 on a CUDA card from Ampere on, else fp32"
    )
