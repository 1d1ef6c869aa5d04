"""The blocks' matrices, and the 16-bit copies that spare them a cast in every micro-batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, working_weight(self, "weight"), self.bias)


def working_weight(module: nn.Module, name: str) -> Tensor:
    weight, copy = getattr(module, name), getattr(module, f"{name}_copy", None)
    return weight if copy is None else _StandIn.apply(weight, copy)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


class WorkingCopies:
    """Of the named parameters, which must be used through `working_weight`."""

    def __init__(self, model: nn.Module, names: list[str], dtype: torch.dtype) -> None:
        self._weights = [model.get_parameter(name).detach() for name in names]
        self.copies = [weight.to(dtype) for weight in self._weights]
        for name, copy in zip(names, self.copies, strict=True):
            owner, _, leaf = name.rpartition(".")
            # Not a buffer, which DDP would broadcast at every step.
            setattr(model.get_submodule(owner), f"{leaf}_copy", copy)

    def refresh(self) -> None:
        torch._foreach_copy_(self.copies, self._weights)
