"""The functions of the Python interface. They import torch only when they are called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from mindtrain.backends.launcher import expandable_segments
from mindtrain.backends.schedulers import adopt_scheduler_variables
from mindtrain.errors import ConfigError

if TYPE_CHECKING:
    from torch import nn

    from mindtrain.model.spec import ModelSpec
    from mindtrain.tokenizer.base import Tokenizer
    from mindtrain.training.assembly.inputs import ConfigSource


def fit(config: ConfigSource, **arguments: Any) -> dict[str, Any]:
    """Trains, and returns `out_dir`, `finished` and the latest value of each metric.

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
