"""torch.compile for the blocks and the loss head. If it fails, the run goes on without it."""

import functools
from typing import Any

import torch
from torch import nn

from mindtrain.console import say
from mindtrain.kernels.fusion import Function, fusing


class Compiler:
    def __init__(self, reads_sizes: bool = False) -> None:
        """`reads_sizes` says that the blocks read the sizes of some tensors from the device."""
        self._reads_sizes = reads_sizes
        self.failed: set[str] = set()  # the parts that run uncompiled after all

    def compile_model(self, model: nn.Module, blocks: nn.ModuleList, cuda_graphs: bool) -> None:
        # All blocks share one graph, and the hooks that backends put on a block stay outside it.
        mode = "reduce-overhead" if cuda_graphs else None
        for block in blocks:
            block.forward = self._compiled(block.forward, "the blocks", mode)
        for_head = functools.cache(lambda function: self._compiled(function, "the loss head"))
        model.forward = fusing(for_head)(model.forward)

    def _compiled(self, function: Function, part: str, mode: str | None = None) -> Function:
        compiled = torch.compile(function, dynamic=False, mode=mode)
        if self._reads_sizes:
            compiled = torch._dynamo.config.patch(capture_scalar_outputs=True)(compiled)

        def call(*inputs: Any, **options: Any) -> Any:
            if part not in self.failed:
                try:
                    return compiled(*inputs, **options)
                except torch._dynamo.exc.TorchDynamoException as error:
                    if isinstance(cause := _cause(error), torch.OutOfMemoryError):
                        raise cause from None
                    self.failed.add(part)
                    say(
                        f"Compiling {part} failed ({_first_line(cause)}). Going on without, which "
                        "is slower and takes more memory than planned."
                    )
            return function(*inputs, **options)

        return call


def compiler_failure(device: torch.device) -> str | None:
    """Why the compiler fails on a trivial function. Known early, that can change the plan."""
    try:
        torch.compile(_smallest_function, dynamic=False)(torch.ones(8, device=device))
    except Exception as error:  # a broken toolchain raises all kinds
        return _first_line(_cause(error))
    return None


def _smallest_function(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def _cause(error: BaseException) -> BaseException:
    return getattr(error, "inner_exception", error)


def _first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:300]
