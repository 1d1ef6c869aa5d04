"""Next-token prediction. Pretraining and SFT differ only in which targets count."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mindtrain.constants import IGNORED
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.attention import Documents
from mindtrain.kernels.loss import Head, loss_head
from mindtrain.model.config import ModelConfig
from mindtrain.objectives.contract import Forward, Objective


class LanguageModelling(Objective):
    def __init__(self, model: ModelConfig) -> None:
        self.weights = {"loss": 1.0} | (
            {"balance_loss": model.balance_weight} if model.use_moe else {}
        )

    def counts(self, batch: Batch) -> dict[str, int]:
        targets = int((batch.targets != IGNORED).numpy().sum())
        sequences = batch.lengths > 0 if batch.sequences is None else batch.sequences >= 0
        return {"loss": targets, "targets": targets, "balance_loss": int(sequences.numpy().sum())}

    def sums(self, model: Forward, batch: Batch) -> dict[str, Tensor]:
        sums = run_model(model, batch, loss_head(batch.targets))
        return sums | {"nats": sums["loss"].detach()}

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


def run_model(model: Forward, batch: Batch, head: Head) -> dict[str, Tensor]:
    documents = None
    if batch.positions is not None:
        documents = Documents.from_positions(batch.positions, batch.bounds)
    return model(batch.input_ids, head=head, lengths=batch.lengths, documents=documents)
