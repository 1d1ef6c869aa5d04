"""One optimizer step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mindtrain.backends.contract import Backend
from mindtrain.backends.world import World
from mindtrain.data.loading.batch import Batch
from mindtrain.objectives.contract import Forward, Objective


@dataclass(frozen=True)
class Outcome:
    """Its tensors are still on the device, and may not be computed yet."""

    counts: dict[str, int]  # of all ranks
    sums: dict[str, Tensor]  # of this rank
    grad_norm: Tensor
    applied: Tensor

    def metrics(self, objective: Objective, world: World) -> dict[str, Any]:
        """Collective, and waits for the device."""
        sums = {name: world.sum(value.cpu()) for name, value in self.sums.items()}
        return objective.metrics(sums, self.counts) | {"grad_norm": self.grad_norm.item()}


def train_step(
    backend: Backend,
    objective: Objective,
    batches: Sequence[Batch],
    lr: float,
    on_micro_step: Callable[[float], None] = lambda share_done: None,
) -> Outcome:
    counts, sums = accumulate_step(backend, objective, batches, on_micro_step)
    return Outcome(counts, sums, *backend.step(lr))


def accumulate_step(
    backend: Backend,
    objective: Objective,
    batches: Sequence[Batch],
    on_micro_step: Callable[[float], None],
) -> tuple[dict[str, int], dict[str, Tensor]]:
    """Leaves the step's gradient with the backend. Returns the counts and this rank's sums."""
    terms, local = list(objective.weights), [objective.counts(batch) for batch in batches]
    totals = backend.world.sum(torch.tensor([list(c.values()) for c in local]).sum(dim=0))
    counts = dict(zip(local[0], totals.numpy().tolist(), strict=True))
    sums: dict[str, Tensor] = {}

    def share_of_loss(batch: Batch, model: Forward) -> Tensor:
        results = objective.sums(model, batch.to(backend.world.device))
        for name, value in results.items():
            sums[name] = sums.get(name, 0) + value.detach()
        parts = [results[t] * (objective.weights[t] / max(counts[t], 1)) for t in terms]
        return sum(parts[1:], parts[0])

    for done, batch in enumerate(batches, 1):
        backend.accumulate(partial(share_of_loss, batch), last=done == len(batches))
        on_micro_step(done / len(batches))
    return counts, sums
