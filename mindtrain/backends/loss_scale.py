"""Dynamic loss scaling for fp16.

It is driven by the global gradient norm, which all ranks share, so one class serves every
backend; torch's and fairscale's scalers each fit only some. It never reads from the device.
"""

import torch
from torch import Tensor

_LARGEST_INITIAL_SCALE = 2.0**16
_STEPS_BEFORE_GROWTH = 2000


class LossScale:
    def __init__(self, device: torch.device, tokens_per_step: int) -> None:
        # A mean over few tokens has large gradients, and would lose its first steps to overflow.
        initial = min(_LARGEST_INITIAL_SCALE, 16.0 * 2 ** tokens_per_step.bit_length())
        self.scale = torch.tensor(initial, device=device)
        self._clean_steps = torch.tensor(0.0, device=device)

    def unscale(self, gradients: list[Tensor]) -> None:
        torch._foreach_div_(gradients, self.scale.to(gradients[0].device))

    def update(self, finite: Tensor) -> None:
        clean_steps = torch.where(finite, self._clean_steps + 1, 0.0)
        grow = clean_steps >= _STEPS_BEFORE_GROWTH
        self.scale = self.scale * torch.where(finite, torch.where(grow, 2.0, 1.0), 0.5)
        self._clean_steps = torch.where(grow, 0.0, clean_steps)

    def state(self) -> Tensor:
        return torch.stack((self.scale, self._clean_steps)).cpu()

    def restore(self, state: Tensor) -> None:
        self.scale, self._clean_steps = state.to(self.scale.device)
