"""What every backend does to the model before it shards it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from mindtrain.backends.config import BackendConfig
from mindtrain.model.gpt import GPT
from mindtrain.transforms.compiling import Compiler
from mindtrain.transforms.recompute import Recomputation, apply_recomputation


def recomputation_of(config: BackendConfig) -> Recomputation:
    return Recomputation(
        config.grad_checkpointing, config.recompute_layers, config.recompute_segments
    )


def recompute_and_compile(
    model: GPT,
    config: BackendConfig,
    compiler: Compiler,
    checkpoint: Callable[..., Any] | None = None,
) -> None:
    """`checkpoint(function, *args)` is a library's own, in place of torch's."""
    apply_recomputation(model, recomputation_of(config), checkpoint)
    if config.compile:
        compiler.compile_model(model, config.cuda_graphs)


def eagerly(config: BackendConfig) -> AbstractContextManager[Any]:
    """For rare passes, where a second graph would cost more to compile than it saves."""
    return torch.compiler.set_stance("force_eager") if config.compile else nullcontext()


@contextmanager
def evaluating(model: nn.Module, config: BackendConfig) -> Iterator[nn.Module]:
    model.eval()
    try:
        with torch.no_grad(), eagerly(config):
            yield model
    finally:
        model.train()
