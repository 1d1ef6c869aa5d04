"""Direct preference optimisation.

The reference is the model as the run found it. It scores each sequence once, before the first
step, and checkpoints keep those scores: there is never a second model in memory.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import HeadInputs, cross_entropy_sum, token_losses
from mindtrain.model.config import ModelConfig
from mindtrain.objectives.contract import Forward, Start
from mindtrain.objectives.language import LanguageModelling, run_model

_REFERENCE = "objective/reference_log_likelihoods"


class Preference(LanguageModelling):
    """In a row, each chosen sequence is followed by its rejected one."""

    def __init__(self, model: ModelConfig, beta: float) -> None:
        super().__init__(model)
        self._beta = beta

    def start(self, start: Start) -> None:
        if _REFERENCE in start.saved:
            self._reference = start.saved[_REFERENCE].to(start.device)
            return
        scores = torch.zeros(start.sequences + 1)  # the last takes the rows' empty places

        def score(model: Forward, batch: Batch) -> None:
            assert batch.sequences is not None
            sums = run_model(model, batch, lambda x: {"scores": _log_likelihoods(batch, x)})
            scores[batch.sequences.cpu()] = sums["scores"].cpu()

        start.sweep(score)
        self._reference = start.sum_over_ranks(scores).to(start.device)

    def state(self) -> dict[str, Tensor]:
        return {_REFERENCE: self._reference.cpu()}

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = super().counts(batch)
        return counts | {"loss": counts["balance_loss"] // 2}

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return run_model(model, batch, partial(self._head, batch))

    def _head(self, batch: Batch, inputs: HeadInputs) -> dict[str, Tensor]:
        assert batch.sequences is not None
        scores, is_pair = _log_likelihoods(batch, inputs), batch.sequences[:, ::2] >= 0
        rewards = self._beta * (scores - self._reference[batch.sequences])
        margins = (rewards[:, ::2] - rewards[:, 1::2]) * is_pair
        loss = -(F.logsigmoid(margins) * is_pair).sum()
        if torch.is_grad_enabled():
            # Its gradient is that of a cross-entropy in which each sequence has this weight.
            pull = self._beta * torch.sigmoid(-margins) * is_pair
            weights = torch.stack((pull, -pull), dim=-1).flatten(1).gather(1, _sequence_of(batch))
            weighted = cross_entropy_sum(inputs, batch.targets, weights)
            loss = loss + (weighted - weighted.detach())
        wins = (margins > 0).sum()
        return {"loss": loss, "margin": margins.sum(), "accuracy": wins, "nats": -scores.sum()}

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        means = {key: sums[key].item() / max(counts["loss"], 1) for key in ("margin", "accuracy")}
        return super().metrics(sums, counts) | means


def _sequence_of(batch: Batch) -> Tensor:
    assert batch.positions is not None
    return Documents.from_positions(batch.positions).ids


def _log_likelihoods(batch: Batch, inputs: HeadInputs) -> Tensor:
    """[rows, MAX_SEQUENCES], without gradients."""
    losses = token_losses(inputs, batch.targets)
    sums = losses.new_zeros(len(losses), MAX_SEQUENCES)
    return -sums.scatter_add_(1, _sequence_of(batch), losses)
