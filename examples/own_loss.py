"""Adds PaLM's z-loss, which keeps the logits small, to the cross-entropy.

python examples/own_loss.py [CONFIG]
"""

import sys
from types import MappingProxyType

import torch.nn.functional as F

import mindtrain


class WithZLoss(mindtrain.Objective):
    weights = MappingProxyType({"loss": 1.0, "z_loss": 1e-2})

    def sums(self, model, batch):
        # Return sums, not means. The trainer divides by the number of targets on all ranks.
        logits = model.logits(batch).float()  # [rows, length, vocabulary]
        loss = F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum")
        is_target = batch.targets >= 0
        return {"loss": loss, "z_loss": (logits.logsumexp(dim=-1).square() * is_target).sum()}


if __name__ == "__main__":
    result = mindtrain.fit(
        sys.argv[1] if sys.argv[1:] else "quickstart.yaml", objective=WithZLoss()
    )
    print(f"held-out loss {result['val_loss']:.4f}, z-loss {result['val_z_loss']:.4f}")
