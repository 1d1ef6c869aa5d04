"""The blocks' matrices, and the 16-bit copies that spare them a cast in every micro-batch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import Parts, joint_factors

_FEW_TOKENS = 32


class Linear(nn.Linear):
    """One or several matrices, end to end, with the adapters that the config gives them."""

    def __init__(self, config: ModelConfig, inputs: int, parts: Parts, bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts, self.lora_scale = dict(parts), config.lora_scale
        self.is_adapted = not config.adapted.isdisjoint(parts)
        for part, rows in parts.items():
            if part in config.adapted:
                setattr(self, f"{part}_a", nn.Parameter(torch.empty(config.lora_rank, inputs)))
                setattr(self, f"{part}_b", nn.Parameter(torch.empty(rows, config.lora_rank)))

    def forward(self, x: Tensor) -> Tensor:
        result = linear(x, working_weight(self, "weight"), self.bias)
        if not self.is_adapted:
            return result
        a, b = joint_factors(self.parts, lambda name: getattr(self, name, None))
        return result + F.linear(F.linear(x, a) * self.lora_scale, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For the few tokens of a decoding step, a CPU's BLAS would leave all but one core idle."""
    if x.requires_grad or not (x.is_cpu and torch.is_inference_mode_enabled()):
        return F.linear(x, weight, bias)
    tokens = x.flatten(0, -2)
    if len(tokens) > _FEW_TOKENS:
        return F.linear(x, weight, bias)
    shares = math.gcd(torch.get_num_threads(), len(weight))
    columns = torch.bmm(weight.unflatten(0, (shares, -1)), tokens.T.expand(shares, -1, -1))
    result = columns.flatten(0, 1).T.contiguous().view(*x.shape[:-1], -1)
    return result if bias is None else result + bias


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
        # The parameters themselves: a backend may move their data.
        self._weights: list[Tensor] = [model.get_parameter(name) for name in names]
        self.copies = [weight.detach().to(dtype) for weight in self._weights]
        for name, copy in zip(names, self.copies, strict=True):
            owner, _, leaf = name.rpartition(".")
            # Not a buffer, which DDP would broadcast at every step.
            setattr(model.get_submodule(owner), f"{leaf}_copy", copy)

    @torch.no_grad()
    def refresh(self) -> None:
        torch._foreach_copy_(self.copies, self._weights)
