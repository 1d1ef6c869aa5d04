"""Kahneman-Tversky optimisation, from replies that are each labelled good or bad.

A reply counts as a gain or a loss against a baseline: the model's mean distance from its reference
on replies to other prompts. That is measured on the whole step, and not on each micro-batch.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mindtrain.console import say
from mindtrain.constants import IGNORED
from mindtrain.data.loading.batch import Batch
from mindtrain.objectives.base import Context
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.language_model import Sums
from mindtrain.objectives.preference import (
    AgainstFirstWeights,
    by_sequence,
    log_likelihoods,
    sequence_ids,
)

_USUAL_BALANCE = 0.5, 2.0  # of the good replies' whole weight to the bad ones'


class KTO(AgainstFirstWeights):
    """The sequences with even numbers are the data's. Each is followed by its mismatched one."""

    data_kind = "labelled"
    needs_trained_model = True

    def __init__(self, beta: float, desirable: float, undesirable: float) -> None:
        super().__init__(beta)
        self._label_weights, self._baseline = (desirable, undesirable), 0.0

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls(config.kto_beta, config.desirable_weight, config.undesirable_weight)

    def start(self, context: Context) -> None:
        self._context = context
        labels = [context.note(n)["label"] for n in range(0, context.num_sequences - 1, 2)]
        self._labels = torch.tensor([*labels, False], device=context.device)
        if labels:
            self._warn_of_imbalance(sum(labels), len(labels) - sum(labels))
        super().start(context)

    def _warn_of_imbalance(self, good: int, bad: int) -> None:
        (low, high), weights = _USUAL_BALANCE, self._label_weights
        if not low * bad * weights[1] <= good * weights[0] <= high * bad * weights[1]:
            cure = (
                f" --objective.undesirable_weight {good * weights[0] / max(bad, 1):.2g} evens them."
            )
            say(
                f"Warning: {good:,} replies are labelled true, and {bad:,} false, and KTO learns "
                f"best from a balance.{cure if good and bad else ''}"
            )

    def batches(self, batches: list[Batch]) -> list[Batch]:
        context = self._context
        total = torch.zeros(2, dtype=torch.float64)
        with context.inference() as model:
            for batch in batches:
                other = _half(batch, 1).to(context.device)
                assert other.sequences is not None
                log_ratios = log_likelihoods(model, other) - self._reference[other.sequences]
                is_there = other.sequences >= 0
                total += torch.stack(((log_ratios * is_there).sum(), is_there.sum())).cpu()
        distance, count = context.sum_over_ranks(total).tolist()
        self._baseline = max(0.0, distance / max(count, 1))
        return [_half(batch, 0) for batch in batches]

    def traced_batch(self, batch: Batch, rows: int) -> Batch:
        return batch

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": int(_is_own(batch).numpy().sum())}

    def terms(self, logprobs: Tensor, batch: Batch) -> Sums:
        assert batch.sequences is not None
        is_own, is_good = _is_own(batch), self._labels[batch.sequences // 2]
        log_ratios = by_sequence(logprobs, batch) - self._reference[batch.sequences]
        # A held-out loss has no baseline, so that one step's can be compared with another's.
        baseline = self._baseline if logprobs.requires_grad else 0.0
        margins = self.beta * (log_ratios - baseline) * torch.where(is_good, 1, -1) * is_own
        weights = torch.where(is_good, *self._label_weights) * is_own
        return {
            "loss": (weights * torch.sigmoid(-margins)).sum(),
            "margin": margins.sum(),
            "accuracy": (margins > 0).sum(),
            "kl": baseline * is_own.sum(),
        }

    def describe(self, metrics: Mapping[str, Any]) -> str:
        return f"accuracy {metrics['accuracy']:.0%}  margin {metrics['margin']:.3f}"


def _is_own(batch: Batch) -> Tensor:
    assert batch.sequences is not None
    return (batch.sequences >= 0) & (batch.sequences % 2 == 0)


def _half(batch: Batch, parity: int) -> Batch:
    """Returns the data's own sequences, or the mismatched ones, in rows of half the length."""
    assert batch.positions is not None and batch.sequences is not None
    (rows, length), lengths = batch.input_ids.shape, batch.lengths.numpy()
    is_kept = (sequence_ids(batch).numpy() % 2 == parity) & (np.arange(length) < lengths[:, None])
    sizes = is_kept.sum(axis=1)
    is_filled = np.arange(length // 2) < sizes[:, None]

    def gathered(values: Tensor, padding: int) -> Tensor:
        result = np.full((rows, length // 2), padding)
        result[is_filled] = values.numpy()[is_kept]
        return torch.from_numpy(result)

    numbers = batch.sequences[:, parity::2]
    return replace(
        batch,
        input_ids=gathered(batch.input_ids, 0),
        targets=gathered(batch.targets, IGNORED),
        positions=gathered(batch.positions, 1),
        lengths=torch.from_numpy(sizes),
        sequences=torch.cat((numbers, torch.full_like(numbers, -1)), dim=1),
    )
