"""Plain single-device training in fp32. It uses no backend."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mindtrain.backends.contract import Blueprint
from mindtrain.data.loading.batch import Batch
from mindtrain.model.gpt import GPT
from mindtrain.model.matrices import hidden_matrices
from mindtrain.objectives.contract import Objective
from mindtrain.optim.optimizers import allocate_state, make_optimizer, parameter_groups


@dataclass(frozen=True)
class Trajectory:
    losses: list[float]
    grad_norms: list[float]
    weights: dict[str, Tensor]  # after the last step, on the CPU


def train_plainly(
    model: GPT,
    blueprint: Blueprint,
    objective: Objective,
    steps: Iterable[tuple[Batch, float]],
) -> Trajectory:
    """`steps`: each step's whole global batch, and its learning rate."""
    device, optim = model.embedding.device, blueprint.optim
    groups = parameter_groups(optim, model.named_parameters(), hidden_matrices(blueprint.model))
    optimizer = make_optimizer(replace(optim, name=optim.name.removesuffix("8bit")), groups)  # type: ignore[arg-type]
    allocate_state(optimizer)
    losses, norms = [], []
    for batch, lr in steps:
        counts, loss = objective.counts(batch), 0.0
        for row in batch.split(1):  # one at a time, to fit wherever the run itself does
            sums = objective.sums(model, row.to(device))
            means = {term: sums[term] / max(counts[term], 1) for term in objective.weights}
            torch.stack([objective.weights[t] * mean for t, mean in means.items()]).sum().backward()
            loss += means["loss"].item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), optim.grad_clip or torch.inf)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss)
        norms.append(norm.item())
    return Trajectory(losses, norms, {n: p.detach().cpu() for n, p in model.named_parameters()})
