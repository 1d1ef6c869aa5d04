"""Group relative policy optimisation: a sample's advantage is its reward against its group's."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.objectives.language_model import Sums
from mindtrain.objectives.policy import (
    ADVANTAGES,
    OLD,
    REFERENCE,
    WEIGHTS,
    Named,
    PolicyGradient,
    clipped_terms,
    kl_estimate,
)
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.objectives.rollout_batch import RolloutBatch, Sample, count_sampled

_SAMPLE_RATIO = "sample_log_ratio"


class Variant(NamedTuple):
    mean_over: str  # tokens; samples, each the mean of its tokens; or slots, --max-new-tokens each
    clip: float
    clip_high: float | None  # None: as `clip`


# The ranges are those of their papers, and CISPO's cap that of ScaleRL.
VARIANTS = {
    "dapo": Variant("tokens", 0.2, 0.28),
    "grpo": Variant("samples", 0.2, None),
    "dr_grpo": Variant("slots", 0.2, None),
    "cispo": Variant("tokens", 0.2, 5.0),
    "gspo": Variant("samples", 3e-4, 4e-4),
}


class GRPO(PolicyGradient):
    defaults: ClassVar[dict[str, Any]] = {"group_size": 8, "kl_coef": 0.0, "rollout_epochs": 1}

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        if self.group_size < 2:
            raise ConfigError(
                "GRPO compares the samples of a prompt. Give --group-size 2 or more, or use "
                "--objective ppo."
            )
        self._name, variant = config.policy_loss, VARIANTS[config.policy_loss]
        self._mean_over, self._clip = variant.mean_over, config.clip or variant.clip
        self._clip_high = config.clip_high or max(variant.clip_high or 0, self._clip)
        if self._name == "cispo" and self._clip_high < 1:
            raise ConfigError(
                f"With the cispo loss, --clip-high is a cap on the ratio, and {self._clip_high:g} "
                "would cap every token. Give more than 1, or use --policy-loss dapo."
            )
        scales = config.scale_advantages
        self._scales = self._name != "dr_grpo" if scales is None else scales

    def prepare(self, samples: list[Sample]) -> None:
        rewards = np.array([sample.episode.reward for sample in samples])
        rewards = rewards.reshape(-1, self.group_size)
        advantages = rewards - rewards.mean(axis=1, keepdims=True)
        if self._scales:
            advantages /= rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4
        is_flat = np.ptp(rewards, axis=1) == 0
        advantages[is_flat] = 0  # The mean may have been rounded.
        self._flat = set(map(id, compress(samples, is_flat.repeat(self.group_size))))
        for (episode, columns), advantage in zip(samples, advantages.flat, strict=True):
            columns[ADVANTAGES] = np.full(len(episode.sampled), advantage)
            if self._mean_over == "samples":  # Weights below 1 would underflow in fp16.
                columns[WEIGHTS] *= self.rollouts.max_new_tokens / max(1, len(episode.sampled))
        if self.needs_reference:
            self.score(samples, self._context.reference, REFERENCE)

    def needed(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """A flat group has no gradient, unless it is from the KL term or the entropy."""
        config = self.rollouts
        if not config.skip_flat_groups and (self.needs_reference or config.entropy_coef):
            return samples
        kept = [sample for sample in samples if id(sample) not in self._flat] or samples[:1]
        if not config.skip_flat_groups:  # The mean is still over them all.
            share = self._denominator(kept) / max(1, self._denominator(samples))
            for sample in kept:
                sample.columns[ADVANTAGES] *= share
        return kept

    def _denominator(self, samples: Sequence[Sample]) -> int:
        return count_sampled(samples) if self._mean_over == "tokens" else len(samples)

    def counts(self, batch: Batch) -> dict[str, int]:
        if self._mean_over == "tokens":
            return {"loss": batch.count_targets()}
        return {"loss": batch.count_sequences() * self.rollouts.max_new_tokens}

    def add_columns(
        self, columns: dict[str, Tensor], batch: RolloutBatch, logprobs: Callable[[], Tensor]
    ) -> None:
        if self._name == "gspo" and OLD in columns:
            assert batch.places is not None
            is_real = (columns[WEIGHTS] > 0).float()
            both = torch.stack(((logprobs() - columns[OLD]) * is_real, is_real), dim=1)
            rows = both.new_zeros(batch.targets.numel(), 2).index_copy_(0, batch.places, both)
            sums, lengths = rows.view(*batch.targets.shape, 2).sum(dim=1).unbind(dim=1)
            means = (sums / lengths.clamp(min=1))[:, None].expand(batch.targets.shape)
            columns[_SAMPLE_RATIO] = batch.at_targets(means)

    def token_terms(self, logprobs: Tensor, columns: Named) -> Sums:
        advantages = columns[ADVANTAGES]
        ratio = token_ratio = (logprobs - columns.get(OLD, logprobs.detach())).exp()
        if _SAMPLE_RATIO in columns:  # It has its sample's value, and its own token's gradient.
            ratio = (columns[_SAMPLE_RATIO] + (logprobs - logprobs.detach())).exp()
        if self._name == "cispo":
            loss = -ratio.clamp(max=self._clip_high).detach() * advantages * logprobs
            is_clipped = (ratio > self._clip_high) & (advantages > 0)  # as TRL counts them
            terms = {"loss": loss, "clip_share": is_clipped.float()}
        else:
            terms = clipped_terms(ratio, advantages, self._clip, self._clip_high)
        if self.needs_reference:  # Without the ratio, k3's gradient would not be the KL's.
            terms["kl"] = kl_estimate(columns[REFERENCE] - logprobs) * token_ratio
            terms["loss"] = terms["loss"] + self.kl_coef * terms["kl"]
        return terms
