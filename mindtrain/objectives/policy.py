"""What GRPO and PPO share: a step samples from the model, and then learns from the rewards.

Every rank has all of a step's samples, so advantages and updates never depend on who wrote which.
A step may make several updates, and a checkpoint falls only between steps: it needs no samples.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.loss import HeadInputs
from mindtrain.kernels.policy_loss import Distribution, policy_loss, sampled_log_probs
from mindtrain.kernels.shared_prompts import SharedPrompts
from mindtrain.objectives.base import Context, Objective
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.episodes import Episode, in_groups, summarise
from mindtrain.objectives.language_model import LanguageModel, Sums
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.objectives.rollout_batch import RolloutBatch, Sample, count_sampled
from mindtrain.transforms.score_head import SCORE, scores

# The columns of a sample. `weights` is a token's share of the loss, and 0 where there is none.
SAMPLER, OLD, REFERENCE = "sampler", "old", "reference"
ADVANTAGES, WEIGHTS = "advantages", "weights"
OLD_VALUES, RETURNS = "old_values", "returns"
_PER_TOKEN = ("kl", "clip_share", "logprob_gap", "value_loss")
Named = Mapping[str, Tensor]


class PolicyGradient(Objective):
    data_kind = "prompts"
    needs_trained_model = True
    defaults: ClassVar[dict[str, Any]]  # for the settings that are None
    rollouts: PolicyConfig

    def __init__(self, config: PolicyConfig) -> None:
        missing = {k: v for k, v in self.defaults.items() if getattr(config, k) is None}
        self.rollouts = config = replace(config, **missing)
        self.group_size, self.kl_coef = config.group_size or 1, config.kl_coef or 0.0
        self.needs_reference = self.kl_coef > 0
        self.episodes: list[Episode] = []  # of the latest step
        self._drift: list[Tensor] = []  # from the sampled policy, summed in each micro-batch

    @classmethod
    def from_config(cls, config: ObjectiveConfig) -> Self:
        return cls(config)

    @classmethod
    def default_lr(cls, has_lora: bool, parameters: int) -> float:
        """It gives the usual 1e-6 for 8B, and what tiny models were found to need."""
        return float(f"{min(5e-4, 0.1 / math.sqrt(parameters)) * (10 if has_lora else 1):.1g}")

    def start(self, context: Context) -> None:
        self._context = context
        vocabulary = context.tokenizer.vocab_size if context.tokenizer else 1
        self._distribution = Distribution(self.rollouts.temperature, vocabulary)

    def updates(self, batches: list[Batch], step: int) -> Iterator[list[Batch]]:
        context, config = self._context, self.rollouts
        assert context.rollouts
        self._prompts_at_a_time, self._length = len(batches[0].lengths), context.longest_sample
        self.episodes = context.rollouts.collect(self._prompts_of_all_ranks(batches), step)
        samples = [self._sample(episode) for episode in self.episodes]
        self.prepare(samples)
        parts = [self.needed(part) for part in self._minibatches(samples)]
        passes = parts * (config.rollout_epochs or 1)
        if len(passes) > 1 and OLD not in samples[0].columns:
            self.score([sample for part in parts for sample in part], context.inference, OLD)
        for number, part in enumerate(passes):
            if number and config.target_kl and self._has_drifted(passes[number - 1]):
                return
            self._drift.clear()
            yield [self._own_rows(part, tuple(part[0].columns))]

    def prepare(self, samples: list[Sample]) -> None:
        """Adds the columns that the loss needs."""
        raise NotImplementedError

    def needed(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Returns those of an update's samples that it must compute: at least one."""
        return samples

    def token_terms(self, logprobs: Tensor, columns: Named) -> Sums:
        """Returns each token's `loss` and `clip_share`, and anything else to log."""
        raise NotImplementedError

    def _prompts_of_all_ranks(self, batches: list[Batch]) -> list[int]:
        """In the order of the data, which the loader dealt out a micro-batch at a time."""
        own = [b.sequences[:, 0].tolist() for b in batches if b.sequences is not None]
        in_turn = zip(*self._context.gather(own), strict=True)
        return [number for shares in in_turn for share in shares for number in share if number >= 0]

    def _sample(self, episode: Episode) -> Sample:
        if self.rollouts.mask_truncated and episode.is_truncated:
            episode = replace(episode, sampled=[], logprobs=[])
        ones = np.ones(len(episode.sampled))
        return Sample(episode, {SAMPLER: np.array(episode.logprobs), WEIGHTS: ones})

    def _minibatches(self, samples: Sequence[Sample]) -> list[Sequence[Sample]]:
        return in_groups(samples, self.rollouts.minibatch_size or len(samples))

    def _own_rows(self, samples: Sequence[Sample], names: tuple[str, ...]) -> RolloutBatch:
        """Every rank gets as many rows, so that they make as many micro-batches."""
        context, rows = self._context, math.ceil(len(samples) / self._context.data_size)
        own, length = samples[context.data_rank * rows :][:rows], self._length
        if context.row_form == "fixed":
            most = self.rollouts.samples_at_a_time(self._prompts_at_a_time, context.data_size)
            rows += -rows % most
        else:
            length = max((len(sample.episode.tokens) - 1 for sample in own), default=1)
        batch = RolloutBatch.of(own, rows, length, names, self.group_size, context.row_form)
        return replace(batch, most_rows=self.rollouts.samples_per_pass)

    @torch.no_grad()
    def score(
        self,
        samples: Sequence[Sample],
        open_model: Callable[[], AbstractContextManager[LanguageModel]],
        name: str,
    ) -> None:
        """Adds a column of a model's log-probabilities, and with the policy's, of any values."""
        context = self._context
        names = [name, OLD_VALUES] if name == OLD and self.has_score_head else [name]

        def scored(model: LanguageModel, batch: RolloutBatch) -> Tensor:
            count, batch = batch.count_targets(), batch.to(context.device)
            results = batch.run(model, partial(self._scoring_head, batch))
            values = [scores(results["hidden"], results[SCORE])] if len(names) > 1 else []
            return torch.stack((results["logprobs"], *values))[:, :count]

        with open_model() as model:  # No micro-batch is larger than one of an update.
            parts = self._minibatches(samples)
            batches = [self._own_rows(part, ()).split(self._prompts_at_a_time) for part in parts]
            own = [torch.cat([scored(model, batch) for batch in some], dim=1) for some in batches]
        in_turn = zip(*context.gather([found.cpu().numpy() for found in own]), strict=True)
        found = np.concatenate([share for shares in in_turn for share in shares], axis=1)
        ends = np.cumsum([len(sample.episode.sampled) for sample in samples])
        for sample, columns in zip(samples, np.split(found, ends[:-1], axis=1), strict=True):
            sample.columns.update(zip(names, columns, strict=True))

    def _scoring_head(self, batch: RolloutBatch, inputs: HeadInputs) -> Sums:
        logprobs = sampled_log_probs(inputs, batch.tokens, self._distribution)
        return {"logprobs": logprobs, "hidden": inputs.hidden}

    def _has_drifted(self, samples: Sequence[Sample]) -> bool:
        total = self._context.sum_over_ranks(torch.stack(self._drift).sum().cpu())
        return total.item() / max(count_sampled(samples), 1) > (self.rollouts.target_kl or math.inf)

    def sums(self, model: LanguageModel, batch: Batch) -> Sums:
        assert isinstance(batch, RolloutBatch)
        columns, bonus = batch.named_columns(), self.rollouts.entropy_coef

        def head(inputs: HeadInputs) -> Sums:
            tokens, distribution = batch.tokens, self._distribution
            self.add_columns(
                columns, batch, lambda: sampled_log_probs(inputs, tokens, distribution)
            )

            def loss_of(logprobs: Tensor, rows: slice) -> Tensor:
                own = {name: column[rows] for name, column in columns.items()}
                return (self.token_terms(logprobs, own)["loss"] * own[WEIGHTS]).sum()

            bonuses = bonus * columns[WEIGHTS] if bonus else None
            loss, logprobs = policy_loss(inputs, tokens, distribution, loss_of, bonuses)
            hidden = {"hidden": inputs.hidden} if self.has_score_head else {}
            return {"loss": loss, "logprobs": logprobs} | hidden

        return self._sums(batch.run(model, head), columns)

    def reference_sums(self, model: LanguageModel, batch: Batch) -> Sums:
        assert isinstance(batch, RolloutBatch)
        results = model.run(batch, lambda x: {"logits": x.logits(), "hidden": x.hidden})
        temperature, vocabulary = self._distribution
        log_p = (batch.at_targets(results["logits"])[:, :vocabulary] / temperature).log_softmax(1)
        logprobs, columns = log_p.gather(1, batch.tokens[:, None])[:, 0], batch.named_columns()
        self.add_columns(columns, batch, logprobs.detach)
        losses = self.token_terms(logprobs, columns)["loss"]
        losses = losses + self.rollouts.entropy_coef * (log_p.exp() * log_p).sum(dim=1)
        results |= {"loss": (losses * columns[WEIGHTS]).sum(), "logprobs": logprobs.detach()}
        return self._sums(results | {"hidden": batch.at_targets(results["hidden"])}, columns)

    def add_columns(
        self, columns: dict[str, Tensor], batch: RolloutBatch, logprobs: Callable[[], Tensor]
    ) -> None:
        """For a loss in which a token's term depends on the others of its sample."""

    def further_sums(self, results: Named, columns: Named) -> Sums:
        return {}

    def _sums(self, results: Named, columns: Named) -> Sums:
        logprobs, is_real = results["logprobs"], columns[WEIGHTS] > 0
        old = columns.get(OLD, logprobs)
        terms = self.token_terms(logprobs, columns)
        terms["logprob_gap"] = (old - columns[SAMPLER]).abs()
        sums = {name: (values * is_real).sum() for name, values in terms.items()}
        self._drift.append((kl_estimate(old - logprobs) * is_real).sum())
        return sums | {"loss": results["loss"]} | self.further_sums(results, columns)

    def traced_batch(self, batch: Batch, rows: int) -> Batch:
        """Every sample is as long as it can be. A micro-batch may begin within a group."""
        context, length = self._context, batch.input_ids.shape[1]
        count = self.rollouts.samples_at_a_time(rows, context.data_size)
        written = min(length, self.rollouts.max_new_tokens)
        ids = batch.input_ids.new_zeros(count, length)
        limits = self.rollouts.minibatch_size, self.rollouts.samples_per_pass
        is_cut = context.data_size > 1 or any(limits)
        prompts = min(count, math.ceil(count / self.group_size) + is_cut)
        distinct = ids.new_zeros(prompts * (length - written) + count * written)
        names = SAMPLER, OLD, REFERENCE, ADVANTAGES, WEIGHTS, OLD_VALUES, RETURNS
        return RolloutBatch(
            input_ids=ids,
            targets=ids.clone(),
            lengths=ids.new_zeros(count),
            prompt_lengths=ids.new_zeros(count),
            columns=torch.zeros(count, length, len(names)),
            names=names,
            group_size=self.group_size,
            form=context.row_form,
            places=ids.new_zeros(count * written),
            shared=SharedPrompts(distinct, distinct.clone(), ids.clone())
            if context.row_form == "shared"
            else None,
        )

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        per_token = dict.fromkeys(_PER_TOKEN, counts["targets"])
        own = super().metrics(sums, {**counts, **per_token})
        return own | summarise(self.episodes, self.group_size)

    def describe(self, metrics: Mapping[str, Any]) -> str:
        text = (
            f"flat groups {metrics['flat_share']:.0%}  length {metrics['completion_length']:.1f}  "
            f"cut off {metrics['truncated_share']:.0%}  entropy {metrics['entropy']:.3f}"
        )
        return text + (f"  KL {metrics['kl']:.4f}" if "kl" in metrics else "")


def kl_estimate(log_ratio: Tensor) -> Tensor:
    """Schulman's k3, from log q - log p at tokens drawn from p. It is never negative."""
    return log_ratio.exp() - log_ratio - 1


def clipped_terms(ratio: Tensor, advantages: Tensor, below: float, above: float) -> Sums:
    """PPO's surrogate."""
    clipped = ratio.clamp(1 - below, 1 + above) * advantages
    loss = -torch.min(ratio * advantages, clipped)
    return {"loss": loss, "clip_share": (clipped < ratio * advantages).float()}
