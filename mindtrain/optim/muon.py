"""torch's Muon on each hidden matrix, and AdamW on the rest."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mindtrain.optim.config import OptimConfig

MOMENTUM = "momentum_buffer"


class Muon(torch.optim.Optimizer):
    """A group with `matrices` is Muon's. That gives the rows of each matrix in a parameter."""

    def __init__(self, groups: list[dict[str, Any]], config: OptimConfig, in_bf16: bool) -> None:
        super().__init__(groups, {"lr": config.lr})
        self.found_inf = torch.tensor(0.0)
        self._config = config
        self._precision: AbstractContextManager[Any] = nullcontext() if in_bf16 else _InFloat32()
        rest = [group for group in self.param_groups if "matrices" not in group]
        self._adam = torch.optim.AdamW(
            rest, config.lr, betas=(config.beta1, config.beta2), eps=config.eps, fused=True
        )
        self._adam.state = self.state

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        self._adam.found_inf = self.found_inf  # type: ignore[attr-defined]
        self._adam.step()
        skip = self.found_inf.bool()
        for group in self.param_groups:
            for parameter in group["params"] if "matrices" in group else ():
                gradient, momentum = parameter.grad, self.state[parameter][MOMENTUM]
                # A skipped step, with no read from the device: the momentum is averaged with
                # itself, and the rate is zero.
                torch.where(skip, momentum, gradient, out=gradient)
                self._orthogonalise(gradient, momentum, group["matrices"][parameter])
                rate = ~skip * (group["lr"] * self._config.muon_lr_scale)
                parameter.mul_(1 - rate * group["weight_decay"]).addcmul_(gradient, rate)

    def _orthogonalise(self, gradient: Tensor, momentum: Tensor, rows: list[int]) -> None:
        """Turns the gradient into the update: as a weight that decays wholly, at a rate of 1."""
        updates, momenta = (x.flatten(0, -2).split(rows) for x in (gradient, momentum))
        muon = torch.optim.Muon(
            updates,
            lr=1.0,
            weight_decay=1.0,
            momentum=self._config.muon_momentum,
            adjust_lr_fn="match_rms_adamw",
        )
        for update, buffer in zip(updates, momenta, strict=True):
            update.grad = update.detach()
            muon.state[update][MOMENTUM] = buffer
        with self._precision:
            muon.step()
        muon.zero_grad()


class _InFloat32(TorchFunctionMode):
    """torch's iteration is always in bf16, which many CPUs and older cards only emulate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.bfloat16 else func(*args, **kwargs or {})
