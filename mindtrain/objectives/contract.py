"""What the loop needs from an objective."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from torch import Tensor

from mindtrain.data.batch import Batch

# The model as its backend wrapped it; called like GPT.forward.
Forward = Callable[..., Any]


class Objective(Protocol):
    """A step minimises the sum over terms of weight × sum / count.

    Sums and counts are taken over the whole global batch, so how it is divided changes nothing.
    """

    @property
    def weights(self) -> Mapping[str, float]:
        """By term. The term named `loss` counts the targets trained on."""

    def counts(self, batch: Batch) -> dict[str, int]:
        """Each term's count, from a batch that is still on the host."""

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        """Each term's unnormalised sum, and any other sums that `metrics` wants."""

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        """What is logged for a step, from its global sums and counts."""
