"""16-bit copies of the blocks' matrices, which spare them a cast in every micro-batch."""

import torch
from torch import Tensor, nn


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
