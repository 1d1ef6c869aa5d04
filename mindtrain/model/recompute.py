"""Activation checkpointing, applied to a model from outside. No parameter is renamed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.utils.checkpoint

from mindtrain.model.gpt import GPT


def apply_recomputation(model: GPT, mode: str, checkpoint: Callable[..., Any] | None) -> None:
    checkpoint = checkpoint or partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
    if mode == "block":
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward)
