"""Learning from preferences between whole replies: DPO, ORPO and SimPO."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import IGNORED, MAX_SEQUENCES
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import HeadInputs, cross_entropy_sum, token_losses
from mindtrain.objectives.base import Context, Objective
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.language_model import LanguageModel, Sums


class Pairwise(Objective):
    """In a row, each chosen sequence is followed by its rejected one."""

    data_kind = "pairs"
    needs_trained_model = True

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.count_sequences() // 2}

    def describe(self, metrics: Mapping[str, Any]) -> str:
        return f"accuracy {metrics['accuracy']:.0%}  margin {metrics['margin']:.3f}"

    @staticmethod
    def compare(rewards: Tensor, batch: Batch, target: float = 0.0) -> Sums:
        """Bradley and Terry's loss, for the sequences' rewards [rows, MAX_SEQUENCES]."""
        assert batch.sequences is not None
        is_pair = batch.sequences[:, ::2] >= 0
        margins = (rewards[:, ::2] - rewards[:, 1::2]) * is_pair
        loss = -(F.logsigmoid(margins - target) * is_pair).sum()
        return {"loss": loss, "margin": margins.sum(), "accuracy": (margins > 0).sum()}


class FromLikelihoods(Objective):
    """Its loss is any function of the tokens' log-probabilities.

    The gradient is then that of a cross-entropy with a weight for each token. So a first pass over
    the chunks of logits finds the weights, and a second takes the gradient.
    """

    fine_tuning_lr, lora_lr = 5e-6, 5e-5

    def terms(self, logprobs: Tensor, batch: Batch) -> Sums:
        """Takes [rows, length], with zeros where there is no target."""
        raise NotImplementedError

    def scored_tokens(self, batch: Batch) -> Tensor:
        return batch.targets

    def sums(self, model: LanguageModel, batch: Batch) -> Sums:
        targets = self.scored_tokens(batch)

        def head(inputs: HeadInputs) -> Sums:
            logprobs = (-token_losses(inputs, targets)).requires_grad_(torch.is_grad_enabled())
            terms = self.terms(logprobs, batch)
            terms["nats"] = -(logprobs * (batch.targets != IGNORED)).sum()
            sums = {name: value.detach() for name, value in terms.items()}
            if torch.is_grad_enabled():
                weights = -torch.autograd.grad(terms["loss"], logprobs)[0]
                surrogate = cross_entropy_sum(inputs, targets, weights)
                sums["loss"] = sums["loss"] + (surrogate - surrogate.detach())
            return sums

        return model.run(batch, head)

    def reference_sums(self, model: LanguageModel, batch: Batch) -> Sums:
        logits, targets = model.logits(batch), self.scored_tokens(batch)
        return self.terms(-F.cross_entropy(logits.mT, targets, reduction="none"), batch)


class AgainstFirstWeights(FromLikelihoods):
    """The reference is the model as the run found it.

    It scores each sequence once, before the first step, and checkpoints keep those scores, so there
    is never a second model in memory.
    """

    def __init__(self, beta: float) -> None:
        self.beta = beta
        self._reference = torch.zeros(0)  # each sequence's log-likelihood under the first weights

    def start(self, context: Context) -> None:
        if not len(self._reference):
            scores = torch.zeros(context.num_sequences + 1)  # empty slots, numbered -1, go last
            resumable = context.batches_to_score
            with context.inference() as model:
                for batch in resumable(scores) if resumable else context.all_batches():
                    assert batch.sequences is not None
                    scores[batch.sequences.cpu()] = log_likelihoods(model, batch).cpu()
            self._reference = context.sum_over_ranks(scores)
        self._reference = self._reference.to(context.device)

    def state_dict(self) -> dict[str, Any]:
        return {"reference_log_likelihoods": self._reference}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reference = state["reference_log_likelihoods"]


class DPO(Pairwise, AgainstFirstWeights):
    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls(config.dpo_beta)

    def terms(self, logprobs: Tensor, batch: Batch) -> Sums:
        log_ratios = by_sequence(logprobs, batch) - self._reference[batch.sequences]
        return self.compare(self.beta * log_ratios, batch)


class SimPO(Pairwise, FromLikelihoods):
    """A reply's reward is its mean log-probability, which needs no reference."""

    def __init__(self, beta: float, gamma: float) -> None:
        self.beta, self.gamma = beta, gamma

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls(config.simpo_beta, config.simpo_gamma)

    def terms(self, logprobs: Tensor, batch: Batch) -> Sums:
        return self.compare(self.beta * _mean_of_replies(logprobs, batch), batch, self.gamma)


class ORPO(Pairwise, FromLikelihoods):
    """The chosen side's cross-entropy, with its prompt as in TRL, plus a loss of the odds ratio."""

    fine_tuning_lr, lora_lr = 1e-5, 1e-4

    def __init__(self, odds_weight: float) -> None:
        self.odds_weight = odds_weight
        self._pairs_per_token = 1.0  # of the step; the two terms are means over different things

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls(config.orpo_lambda)

    def start(self, context: Context) -> None:
        self._sum_over_ranks = context.sum_over_ranks

    def batches(self, batches: list[Batch]) -> list[Batch]:
        counts = torch.tensor([list(self.counts(batch).values()) for batch in batches])
        pairs, tokens = self._sum_over_ranks(counts.sum(dim=0)).tolist()
        self._pairs_per_token = pairs / max(tokens, 1)
        return batches

    def traced_batch(self, batch: Batch, rows: int) -> Batch:
        return batch

    def counts(self, batch: Batch) -> dict[str, int]:
        is_text = (self.scored_tokens(batch) != IGNORED) & _is_chosen(batch)
        return super().counts(batch) | {"text_loss": int(is_text.numpy().sum())}

    def scored_tokens(self, batch: Batch) -> Tensor:
        assert batch.positions is not None
        places = torch.arange(1, batch.input_ids.shape[1] + 1, device=batch.lengths.device)
        goes_on = (batch.positions.roll(-1, 1) > 0) & (places < batch.lengths[:, None])
        return torch.where(goes_on & _is_chosen(batch), batch.input_ids.roll(-1, 1), batch.targets)

    def terms(self, logprobs: Tensor, batch: Batch) -> Sums:
        means = _mean_of_replies(logprobs, batch).clamp(max=-1e-12)  # An empty slot has 0.
        terms = self.compare(means - torch.log(-torch.expm1(means)), batch)
        text, odds = -(logprobs * _is_chosen(batch)).sum(), terms["loss"]
        loss = self._pairs_per_token * text + self.odds_weight * odds
        return terms | {"loss": loss, "text_loss": text, "odds_loss": odds}

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        own = super().metrics(sums, counts)
        return own | {"loss": own["text_loss"] + self.odds_weight * own["odds_loss"]}


def log_likelihoods(model: LanguageModel, batch: Batch) -> Tensor:
    """Returns [rows, MAX_SEQUENCES], without gradients."""
    return model.run(batch, partial(_scoring_head, batch))["scores"]


def _scoring_head(batch: Batch, inputs: HeadInputs) -> Sums:
    return {"scores": -by_sequence(token_losses(inputs, batch.targets), batch)}


def by_sequence(values: Tensor, batch: Batch) -> Tensor:
    """Sums the tokens' [rows, length] to the sequences' [rows, MAX_SEQUENCES]."""
    return values.new_zeros(len(values), MAX_SEQUENCES).scatter_add(1, sequence_ids(batch), values)


def sequence_ids(batch: Batch) -> Tensor:
    assert batch.positions is not None
    return Documents.from_positions(batch.positions).ids


def _is_chosen(batch: Batch) -> Tensor:
    return sequence_ids(batch) % 2 == 0


def _mean_of_replies(logprobs: Tensor, batch: Batch) -> Tensor:
    is_reply = (batch.targets != IGNORED).float()
    return by_sequence(logprobs * is_reply, batch) / by_sequence(is_reply, batch).clamp(min=1)
