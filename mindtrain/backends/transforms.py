"""What every backend does to the model before it shards it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from mindtrain.backends.config import BackendConfig
from mindtrain.model.gpt import GPT
from mindtrain.model.recompute import apply_recomputation


def recompute_and_compile(model: GPT, config: BackendConfig) -> None:
    apply_recomputation(model, config.grad_checkpointing)
    if config.compile:
        # All blocks share one graph, and the hooks that backends put on a block stay outside it.
        for block in model.blocks:
            block.forward = torch.compile(block.forward, dynamic=False)


@contextmanager
def evaluating(model: nn.Module, config: BackendConfig) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if config.compile:  # a second graph would cost more to compile than it saves
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        model.eval()
        stack.callback(model.train)
        yield
