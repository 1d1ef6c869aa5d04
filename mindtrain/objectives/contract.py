"""What the loop needs from an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.choice import Kernels
from mindtrain.model.config import ModelConfig

# The model as its backend wrapped it; called like GPT.forward.
Forward = Callable[..., Any]


@dataclass(frozen=True)
class Start:
    """What an objective may use before the first step."""

    device: torch.device
    dtype: torch.dtype
    saved: Mapping[str, Tensor]  # a resumed checkpoint's tensors
    sequences: int  # in the data
    # Calls its argument on this rank's share of all rows, without gradients or dropout.
    sweep: Callable[[Callable[[Forward, Batch], None]], None]
    sum_over_ranks: Callable[[Tensor], Tensor]
    kernels_for: Callable[[ModelConfig], Kernels | None] = lambda model: None  # a further model


class Objective(ABC):
    """A step minimises the sum over terms of weight × sum / count.

    Sums and counts are taken over the whole global batch, so how it is divided changes nothing.
    """

    weights: Mapping[str, float]  # by term; one is named `loss`

    def start(self, start: Start) -> None:  # noqa: B027
        """Collective."""

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint is to keep, under keys that start with `objective/`."""
        return {}

    @abstractmethod
    def counts(self, batch: Batch) -> dict[str, int]:
        """Each term's count, and `targets`, from a batch that is still on the host."""

    @abstractmethod
    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Each term's unnormalised sum, and any other sums that `metrics` wants.

        Without gradients it scores held-out rows, and must give `nats`: the targets' plain loss.
        """

    @abstractmethod
    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        """What is logged, from global sums and counts."""
