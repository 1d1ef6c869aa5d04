"""Proximal policy optimisation. Its critic is a value head on the policy's own layers."""

from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mindtrain.objectives.language_model import Sums
from mindtrain.objectives.policy import (
    ADVANTAGES,
    OLD,
    OLD_VALUES,
    REFERENCE,
    RETURNS,
    WEIGHTS,
    Named,
    PolicyGradient,
    clipped_terms,
    kl_estimate,
)
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.objectives.rollout_batch import Sample
from mindtrain.transforms.score_head import SCORE, scores

Array = NDArray[np.floating]


class PPO(PolicyGradient):
    has_score_head = True
    defaults: ClassVar[dict[str, Any]] = {"group_size": 8, "kl_coef": 0.02, "rollout_epochs": 2}

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        self.weights = {"loss": 1.0, "value_loss": config.value_coef}
        self._clip = config.clip or 0.2
        self._clip_high = config.clip_high or self._clip

    def prepare(self, samples: list[Sample]) -> None:
        config = self.rollouts
        self.score(samples, self._context.inference, OLD)
        if self.needs_reference:
            self.score(samples, self._context.reference, REFERENCE)
        finals = np.array([sample.episode.reward for sample in samples])
        if config.normalize_rewards:
            # Pairs fix neither a reward model's offset for a prompt, nor a scale that suits the
            # critic. With large rewards, its gradient would take over the layers that it shares.
            groups = finals.reshape(-1, self.group_size if self.group_size > 1 else len(samples))
            finals = (groups - groups.mean(axis=1, keepdims=True)).flatten()
            finals /= max(1.0, finals.std())
        for (_, columns), final in zip(samples, finals, strict=True):
            old, values = columns[OLD].astype(float), columns[OLD_VALUES].astype(float)
            rewards = self.kl_coef * (columns.get(REFERENCE, old) - old)
            rewards[-1:] += final
            columns[ADVANTAGES] = gae(rewards, values, config.gamma, config.gae_lambda)
            columns[RETURNS] = columns[ADVANTAGES] + values
        everything = np.concatenate([sample.columns[ADVANTAGES] for sample in samples])
        if len(everything) > 1:
            mean, spread = everything.mean(), np.sqrt(everything.var(ddof=1) + 1e-8)
            spread = 1 if config.scale_advantages is False else spread
            for sample in samples:
                sample.columns[ADVANTAGES] = (sample.columns[ADVANTAGES] - mean) / spread

    def token_terms(self, logprobs: Tensor, columns: Named) -> Sums:
        ratio = (logprobs - columns[OLD]).exp()
        terms = clipped_terms(ratio, columns[ADVANTAGES], self._clip, self._clip_high)
        if self.needs_reference:  # It is only logged, as the rewards have it already.
            terms["kl"] = kl_estimate(columns[REFERENCE] - columns[OLD])
        return terms

    def further_sums(self, results: Named, columns: Named) -> Sums:
        values, old = scores(results["hidden"], results[SCORE]), columns[OLD_VALUES]
        reach = self.rollouts.value_clip
        errors = [
            (v - columns[RETURNS]) ** 2 for v in (values, values.clamp(old - reach, old + reach))
        ]
        return {"value_loss": (torch.max(*errors) * columns[WEIGHTS]).sum() / 2}


def gae(rewards: Array, values: Array, gamma: float, decay: float) -> Array:
    """Generalised advantage estimation, over the tokens that the model wrote."""
    errors = (rewards + gamma * np.append(values[1:], 0)[: len(values)] - values).tolist()
    for index in reversed(range(len(errors) - 1)):
        errors[index] += gamma * decay * errors[index + 1]
    return np.array(errors)
