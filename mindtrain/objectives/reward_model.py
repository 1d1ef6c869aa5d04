"""Training a reward model: a number for a whole conversation, read at its last token."""

import torch

from mindtrain.data.loading.batch import Batch
from mindtrain.objectives.language_model import LanguageModel, Sums
from mindtrain.objectives.preference import Pairwise, by_sequence
from mindtrain.transforms.score_head import SCORE, scores


class RewardModelling(Pairwise):
    has_score_head = True

    @classmethod
    def default_lr(cls, has_lora: bool, parameters: int) -> float:
        """The head starts from nothing, and a small model needs more than the usual 1e-5."""
        return float(f"{min(1e-3, max(1e-5, 0.3 / parameters**0.5)) * (10 if has_lora else 1):.1g}")

    def sums(self, model: LanguageModel, batch: Batch) -> Sums:
        assert batch.positions is not None
        results = model.run(batch, lambda inputs: {"hidden": inputs.hidden})
        following = torch.arange(1, batch.input_ids.shape[1] + 1, device=batch.lengths.device)
        lengths = batch.lengths[:, None]
        is_last = (following == lengths) | (batch.positions.roll(-1, 1) == 0) & (
            following < lengths
        )
        rewards = by_sequence(scores(results["hidden"], results[SCORE]) * is_last, batch)
        return self.compare(rewards, batch)
