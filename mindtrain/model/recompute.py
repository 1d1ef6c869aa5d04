"""Activation checkpointing, applied to a model from outside. No parameter is renamed."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from mindtrain.model.gpt import GPT


def apply_recomputation(model: GPT, mode: str) -> None:
    if mode == "block":
        for block in model.blocks:
            _recompute(block)


def _recompute(module: nn.Module) -> None:
    module.forward = partial(checkpoint, module.forward, use_reentrant=False)
