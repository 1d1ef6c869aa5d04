"""Direct preference optimisation.

The reference is the model as the run found it. It scores each sequence once, before the first
step, and checkpoints keep those scores, so there is never a second model in memory.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import HeadInputs, cross_entropy_sum, token_losses
from mindtrain.objectives.base import Context, Objective
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.language_model import LanguageModel, Sums


class DPO(Objective):
    """In a row, each chosen sequence is followed by its rejected one."""

    data_kind = "pairs"
    needs_trained_model = True
    fine_tuning_lr, lora_lr = 5e-6, 5e-5

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self._reference = torch.zeros(0)  # each sequence's log-likelihood under the first weights

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls(config.dpo_beta)

    def start(self, context: Context) -> None:
        if not len(self._reference):
            scores = torch.zeros(context.num_sequences + 1)  # empty slots, numbered -1, go last
            with context.inference() as model:
                for batch in context.all_batches():
                    assert batch.sequences is not None
                    results = model.run(batch, partial(_scoring_head, batch))
                    scores[batch.sequences.cpu()] = results["scores"].cpu()
            self._reference = context.sum_over_ranks(scores)
        self._reference = self._reference.to(context.device)

    def state_dict(self) -> dict[str, Any]:
        return {"reference_log_likelihoods": self._reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reference = state["reference_log_likelihoods"]

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.count_sequences() // 2}

    def sums(self, model: LanguageModel, batch: Batch) -> Sums:
        def head(inputs: HeadInputs) -> Sums:
            scores = _scoring_head(batch, inputs)["scores"]
            loss, margins, is_pair = self._loss(scores, batch)
            if torch.is_grad_enabled():
                # DPO's gradient is that of a cross-entropy with these weights for the sequences.
                chosen = self.beta * torch.sigmoid(-margins) * is_pair
                weights = torch.stack((chosen, -chosen), dim=-1).flatten(1)
                token_weights = weights.gather(1, _sequence_ids(batch))
                surrogate = cross_entropy_sum(inputs, batch.targets, token_weights)
                loss = loss + (surrogate - surrogate.detach())
            wins = (margins > 0).sum()
            return {"loss": loss, "margin": margins.sum(), "accuracy": wins, "nats": -scores.sum()}

        return model.run(batch, head)

    def reference_sums(self, model: LanguageModel, batch: Batch) -> Sums:
        losses = F.cross_entropy(model.logits(batch).mT, batch.targets, reduction="none")
        return {"loss": self._loss(_log_likelihoods(losses, batch), batch)[0]}

    def describe(self, metrics: Mapping[str, Any]) -> str:
        return f"accuracy {metrics['accuracy']:.0%}  margin {metrics['margin']:.3f}"

    def _loss(self, scores: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the summed loss and, as [rows, pairs], the margins and which slots hold one."""
        assert batch.sequences is not None
        is_pair = batch.sequences[:, ::2] >= 0
        rewards = self.beta * (scores - self._reference[batch.sequences])
        margins = (rewards[:, ::2] - rewards[:, 1::2]) * is_pair
        return -(F.logsigmoid(margins) * is_pair).sum(), margins, is_pair


def _scoring_head(batch: Batch, inputs: HeadInputs) -> Sums:
    return {"scores": _log_likelihoods(token_losses(inputs, batch.targets), batch)}


def _log_likelihoods(losses: Tensor, batch: Batch) -> Tensor:
    """From the tokens' losses [rows, length] to the sequences' scores [rows, MAX_SEQUENCES]."""
    sums = losses.new_zeros(len(losses), MAX_SEQUENCES)
    return -sums.scatter_add_(1, _sequence_ids(batch), losses)


def _sequence_ids(batch: Batch) -> Tensor:
    assert batch.positions is not None
    return Documents.from_positions(batch.positions).ids
