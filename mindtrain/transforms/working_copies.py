"""16-bit copies of the blocks' matrices, which spare them a cast in every micro-batch."""

import torch
from torch import Tensor, nn

from mindtrain.model.weights import set_tensor


class WorkingCopies:
    """The model must read the named parameters through `working_weight`."""

    def __init__(self, model: nn.Module, names: list[str], dtype: torch.dtype) -> None:
        # These are the parameters and not their data, which a backend may move.
        self._weights: list[Tensor] = [model.get_parameter(name) for name in names]
        self.copies = [weight.detach().to(dtype) for weight in self._weights]
        for name, copy in zip(names, self.copies, strict=True):
            # It is a plain attribute, because DDP would broadcast a buffer at every step.
            set_tensor(model, f"{name}_copy", copy)

    @torch.no_grad()
    def refresh(self) -> None:
        torch._foreach_copy_(self.copies, self._weights)
