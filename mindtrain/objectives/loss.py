"""The whole loss of a step."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from mindtrain.data.loading.batch import Batch
from mindtrain.errors import ConfigError
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.base import Objective
from mindtrain.objectives.language_model import MODEL_SUMS, Forward, LanguageModel, Sums


class Loss:
    """The objective's terms together with the model's own, such as the experts' balance loss."""

    def __init__(self, objective: Objective, spec: ModelSpec) -> None:
        self.objective, self._model_terms = objective, spec.auxiliary_losses

    @property
    def weights(self) -> dict[str, float]:
        return {**self.objective.weights, **self._model_terms}  # an objective may change its own

    def counts(self, batch: Batch) -> dict[str, int]:
        counts = {"targets": batch.count_targets(), **self.objective.counts(batch)}
        return counts | dict.fromkeys(self._model_terms, batch.count_sequences())

    def sums(
        self,
        forward: Forward,
        batch: Batch,
        method: Callable[[LanguageModel, Batch], Sums] | None = None,
    ) -> Sums:
        """`method` is the objective's `sums`, unless another of its methods is given."""
        model = LanguageModel(forward)
        sums = (method or self.objective.sums)(model, batch)
        if not (isinstance(sums, dict) and sums.keys() >= {"loss", *self.objective.weights}):
            raise ConfigError(
                f"{type(self.objective).__name__}.sums must return a dict with `loss`, and with a "
                "tensor for every other term in its `weights`."
            )
        return sums | model.model_sums

    def weighted_mean(self, sums: Sums, counts: Mapping[str, int]) -> Tensor:
        terms = [sums[t] * (weight / max(counts[t], 1)) for t, weight in self.weights.items()]
        return sum(terms[1:], terms[0])

    def metrics(self, sums: Sums, counts: Mapping[str, int]) -> dict[str, Any]:
        own = {name: value for name, value in sums.items() if name not in MODEL_SUMS}
        metrics = self.objective.metrics(own, counts)
        metrics |= {term: sums[term].item() / max(counts[term], 1) for term in self._model_terms}
        if "expert_load" in sums:
            load = sums["expert_load"]  # [layers, experts]
            shares = load / load.sum(dim=1, keepdim=True).clamp(min=1)
            metrics["expert_load"] = shares.mean(dim=0).tolist()
            # The mean over layers would hide a single layer that has collapsed onto one expert.
            metrics["expert_load_max"] = shares.max().item()
        return metrics
