"""The functions of the Python interface. They import torch only when they are called."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from mindtrain.backends.launcher import expandable_segments
from mindtrain.backends.schedulers import adopt_scheduler_variables
from mindtrain.console import say
from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.generation.config import SamplingConfig

if TYPE_CHECKING:
    from torch import nn

    from mindtrain.model.spec import ModelSpec
    from mindtrain.tokenizer.base import Tokenizer
    from mindtrain.training.assembly.inputs import ConfigSource

_ROLES = ("system", "user", "assistant", "tool")


def fit(config: ConfigSource, **arguments: Any) -> dict[str, Any]:
    """Trains, and returns `out_dir`, `finished` and the latest value of each metric.

    A run whose loss has blown up returns too, with `diverged` set, so that a sweep can go on.

    `config` is a YAML file, the name of a shipped one, or a mapping with the same keys. In a
    mapping, the key `config` names a file whose settings the others override. The arguments are
    Trainer's: `model`, `objective`, `optimizer`, `data`, `callbacks` and `raise_on_interrupt`.
    """
    with expandable_segments():
        from mindtrain.training.trainer import Trainer

        return Trainer(config, **arguments).fit()


def plan(
    config: ConfigSource,
    *,
    world_size: int = 1,
    card: str | None = None,
    largest: str | None = None,
    **parts: Any,
) -> dict[str, Any]:
    """Returns what `mindtrain plan --json` prints. `parts` are `model` and so on, as in `fit`."""
    from mindtrain.config.resolve import load_config
    from mindtrain.interop.sources import without_weights
    from mindtrain.training.assembly.inputs import Inputs
    from mindtrain.training.assembly.preview import preview

    with without_weights():
        inputs = Inputs(load_config(config, world_size), **parts)
        return preview(inputs, world_size, None, card, largest)[0]


def verify(config: ConfigSource, *, steps: int = 5, **parts: Any) -> dict[str, Any]:
    """Returns what `mindtrain verify --json` prints. `parts` are as for `plan`."""
    if steps < 1:
        raise ConfigError(f"steps must be at least 1, not {steps}.")
    from mindtrain.training import verify as verification
    from mindtrain.training.assembly.inputs import Inputs

    adopt_scheduler_variables()
    return verification.verify(Inputs(config, **parts), steps)


def load(
    checkpoint: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None = None,
    *,
    model: ModelSpec | None = None,
) -> tuple[nn.Module, Tokenizer]:
    """Opens whatever --checkpoint takes, as a model (CPU, fp32, eval mode) and its tokenizer.

    A run that trained a model of your own needs that model's spec again.
    """
    from mindtrain.interop.sources import open_source

    source = open_source(os.fspath(checkpoint))
    if model is not None:
        source.use_spec(model)
    return source.model(), source.tokenizer(os.fspath(tokenizer) if tokenizer else None)


def generate(
    model: nn.Module, tokenizer: Tokenizer, prompt: str | Iterable[str], **sampling: Any
) -> str | list[str]:
    """Returns what a loaded model writes after the prompt, or a list for several prompts.

    `sampling` takes the command's flags, such as `max_new_tokens`, `temperature` and `seed`.
    """
    from mindtrain.generation.answers import answer, text_requests

    prompts = [prompt] if isinstance(prompt, str) else prompt
    texts = answer(model, tokenizer, text_requests(tokenizer, prompts, _sampling(sampling)))
    return texts[0] if isinstance(prompt, str) else texts


def chat(
    model: nn.Module,
    tokenizer: Tokenizer,
    messages: str | Iterable[Mapping[str, Any]],
    *,
    think: bool | None = None,
    **sampling: Any,
) -> str:
    """Returns a loaded model's reply to a question, or to messages of `role` and `content`."""
    from mindtrain.generation.answers import answer, chat_requests

    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else [*messages]
    if not (turns and all(map(_is_message, turns))):
        raise ConfigError(
            "chat takes a question, or a list of messages, each with a text as `content`, and "
            f"one of {', '.join(_ROLES)} as `role`."
        )
    if not tokenizer.chat_template:
        say("This model was not trained to chat, and may ramble. Use mindtrain.generate.")
    config = _sampling({"max_new_tokens": 512} | sampling)
    return answer(
        model, tokenizer, chat_requests(tokenizer, [list(map(dict, turns))], config, think)
    )[0]


def _is_message(turn: Any) -> bool:
    is_mapping = isinstance(turn, Mapping)
    return is_mapping and turn.get("role") in _ROLES and isinstance(turn.get("content"), str)


def _sampling(settings: dict[str, Any]) -> SamplingConfig:
    known = [field.name for field in dataclasses.fields(SamplingConfig)]
    for name in settings.keys() - known:
        hint = did_you_mean(name, known) or f" They are {', '.join(known)}."
        raise ConfigError(f"There is no sampling setting {name}.{hint}")
    stop = settings.get("stop") or ()
    settings["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
    return SamplingConfig(**settings)
