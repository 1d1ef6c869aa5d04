"""The model as objectives call it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import Head, HeadInputs, loss_head

Forward = Callable[..., Any]  # the model as its backend wrapped it, called like GPT.forward
Sums = dict[str, Tensor]
MODEL_SUMS = ("balance_loss", "expert_load")


class LanguageModel:
    """Its methods keep the sequences of packed rows apart, and set the model's own losses aside."""

    def __init__(self, forward: Forward) -> None:
        self.forward = forward
        self.model_sums: Sums = {}

    def __call__(self, input_ids: Tensor) -> Tensor:
        """Returns the logits for any rows of tokens, each taken as one sequence."""
        return self._set_aside(self.forward(input_ids, head=_logits_head))["logits"]

    def logits(self, batch: Batch) -> Tensor:
        """Returns [rows, length, vocabulary]."""
        return self.run(batch, _logits_head)["logits"]

    def cross_entropy(self, batch: Batch) -> Tensor:
        """Returns the sum over the targets, without holding all the logits at once."""
        return self.run(batch, loss_head(batch.targets))["loss"]

    def run(self, batch: Batch, head: Head) -> dict[str, Any]:
        """The head runs inside the model's forward pass, where sharded weights are gathered."""
        documents = None
        if batch.positions is not None:
            documents = Documents.from_positions(batch.positions, batch.bounds)
        return self._set_aside(
            self.forward(batch.input_ids, head=head, lengths=batch.lengths, documents=documents)
        )

    def _set_aside(self, results: dict[str, Any]) -> dict[str, Any]:
        own = {name: results.pop(name) for name in MODEL_SUMS if name in results}
        if torch.is_grad_enabled() or not self.model_sums:
            self.model_sums = own
        return results


def _logits_head(inputs: HeadInputs) -> Sums:
    return {"logits": inputs.logits()}
