"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mindtrain.data.batch import IGNORED, Batch
from mindtrain.model.config import ModelConfig
from mindtrain.model.loss import loss_head
from mindtrain.objectives.contract import Forward


class LanguageModelling:
    def __init__(self, model: ModelConfig) -> None:
        self.weights = {"loss": 1.0}
        if model.use_moe:
            self.weights["balance_loss"] = model.balance_weight

    def counts(self, batch: Batch) -> dict[str, int]:
        counted = {"loss": batch.targets != IGNORED, "balance_loss": batch.lengths > 0}
        return {term: int(counted[term].numpy().sum()) for term in self.weights}

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        return model(batch.input_ids, head=loss_head(batch.targets), lengths=batch.lengths)

    def metrics(self, sums: Mapping[str, Tensor], counts: Mapping[str, int]) -> dict[str, Any]:
        metrics: dict[str, Any] = {
            term: sums[term].item() / max(counts[term], 1) for term in self.weights
        }
        if "expert_load" in sums:
            load = sums["expert_load"]
            shares = load / load.sum(dim=1, keepdim=True).clamp(min=1)
            metrics["expert_load"] = shares.mean(dim=0).tolist()
            # A mean over layers would hide one that has collapsed.
            metrics["expert_load_max"] = shares.max().item()
        return metrics
