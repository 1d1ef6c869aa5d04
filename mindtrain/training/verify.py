"""A few steps with the user's settings, beside plain fp32 training on the same rows.

The reference shares no backend, fast kernel or hand-written gradient with the run that it checks.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.memory import release_cached_memory
from mindtrain.backends.process_settings import matmul_precision
from mindtrain.backends.world import World
from mindtrain.checkpoint.tensors import weight_key
from mindtrain.console import say
from mindtrain.data.loading.batch import Batch
from mindtrain.kernels.choice import REFERENCES
from mindtrain.model.weights import WeightSource
from mindtrain.objectives.base import Context
from mindtrain.objectives.episodes import Episode, Rollouts
from mindtrain.objectives.loss import Loss
from mindtrain.optim.base import (
    OptimizerSpec,
    fill_missing_gradients,
    parameters_of,
    seed_rounding,
    set_learning_rate,
)
from mindtrain.optim.config import learning_rate
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.assembly.runs import open_trial_run
from mindtrain.training.description import describe_run
from mindtrain.training.metrics import StepResult
from mindtrain.training.run import Run, Trained
from mindtrain.training.trainer import accumulate_and_update
from mindtrain.transforms.storage import as_stored

# Adam turns a rounding error in a gradient near zero into a whole step for that weight, so the
# weights are compared as one vector, against the distance that they have moved.
_EXACT = {"loss": 1e-4, "grad_norm": 1e-4, "weights": 1e-2}
_REDUCED = {"loss": 2e-2, "grad_norm": 2e-2, "weights": 0.25}
_FP8 = {"loss": 5e-2, "grad_norm": 0.1, "weights": 0.5}
# The first update uses its moments before they are rounded, so it and the next gradient are exact.
_EIGHT_BIT = {"loss": 1e-3, "grad_norm": 3e-3, "weights": 4e-2, "first_two_steps": 1e-4}
_PLAIN = replace(REFERENCES, stream_dtype=torch.float32)
_ATTEMPTS_PER_STEP = 20
# Plain attention keeps a length × length matrix for each head, so longer rows recompute it.
_LONGEST_WITHOUT_RECOMPUTING = 512


@dataclass(frozen=True)
class Trajectory:
    steps: Tensor  # [steps, 2], float64: the loss and the gradient norm
    weights: dict[str, Tensor]  # after the last step, on the CPU
    samples: dict[int, list[Episode]]  # by step, in reinforcement learning


@dataclass(frozen=True)
class _Replay:
    """Both runs learn from the reference's samples, since rounding may change a drawn token."""

    samples: dict[int, list[Episode]]
    source: Rollouts

    @classmethod
    def within(cls, samples: dict[int, list[Episode]], context: Context) -> Context:
        return replace(context, rollouts=context.rollouts and cls(samples, context.rollouts))

    def collect(self, prompts: Sequence[int], step: int) -> list[Episode]:
        if step not in self.samples:
            self.samples[step] = self.source.collect(prompts, step)
        return self.samples[step]


def verify(inputs: Inputs, steps: int) -> dict[str, Any]:
    """Returns `ok`, and the largest differences with their limits. It writes nothing."""
    with open_trial_run(inputs) as run:
        say(describe_run(run))
        # Early warm-up steps would move the weights by no more than their own rounding.
        optim, total = run.plan.optimizer.config, max(steps, run.total_steps)
        rates = [max(optim.lr / 10, learning_rate(optim, s + 1, total)) for s in range(steps)]
        plain = _reference(run, rates) if run.world.rank == 0 else None
        samples = run.world.gather(plain.samples if plain else {})[0]
        say(f"Training {steps} steps with your settings.")
        actual = _train(run, rates, samples)
        differences = _weight_differences(run, plain.weights if plain else {})
        limits = _limits(run.backend.config, run.plan.optimizer)
        if plain:  # torch's max, unlike Python's, does not lose a NaN
            loss, norm = (actual - plain.steps)[:, 0].abs(), (actual / plain.steps - 1)[:, 1].abs()
            norm = norm.masked_fill((actual == plain.steps)[:, 1], 0)  # Both may be zero.
            if samples and not plain.steps[:, 1].any():
                say("Warning: no reward differed within its group, so no gradient was compared.")
            differences |= {"loss": loss.max().item(), "grad_norm": norm.max().item()}
            if limits is _EIGHT_BIT:
                differences["first_two_steps"] = early = loss.maximum(norm)[:2].max().item()
                say(
                    "The limits are wider for 8-bit AdamW, which rounds its moments by about 1% "
                    "where the reference keeps fp32. That cannot affect the loss and gradient "
                    f"norm of the first two steps: found {early:.1e}, limit "
                    f"{limits['first_two_steps']:.1e}."
                )
        differences = run.world.gather(differences)[0]
    ok = all(differences[name] <= limit for name, limit in limits.items())
    named = {f"{name}_difference": value for name, value in differences.items()}
    return {"ok": ok, "steps": steps, **named, "limits": limits}


def _limits(config: BackendConfig, optimizer: OptimizerSpec) -> dict[str, float]:
    if config.precision == "fp8":
        return _FP8
    if config.precision != "fp32" or config.tf32 or optimizer.rounds:
        return _REDUCED
    return _EIGHT_BIT if optimizer.has_8bit_state else _EXACT


def _reference(run: Run, rates: list[float]) -> Trajectory:
    try:
        trajectory = train_plainly(run, rates, run.world.device)
    except torch.OutOfMemoryError:
        trajectory = None
    release_cached_memory()
    return trajectory or train_plainly(run, rates, torch.device("cpu"))


@matmul_precision("highest")
def train_plainly(run: Run, rates: list[float], device: torch.device) -> Trajectory:
    say(f"Training {len(rates)} steps of plain fp32 on {device}.")
    spec, world, optim = run.plan.model, World(device), run.plan.optimizer
    model = spec.load(_in_fp32(run), device, _PLAIN)
    if run.source:
        run.source.load_buffers(model)
    for block in spec.blocks_of(model) if run.plan.length > _LONGEST_WITHOUT_RECOMPUTING else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    objective = run.plan.task.make_objective()
    trained, samples = Trained.plain(model), dict[int, Any]()
    context = run.context(trained, world, torch.float32, lambda _, decodes=False: _PLAIN)
    objective.start(_Replay.within(samples, replace(context, row_form="trimmed")))
    if optim.has_8bit_state:
        optim = OptimizerSpec(replace(optim.config, name="adamw"))
    optimizer = optim.build(optim.groups(spec, model), REFERENCES, False, torch.float32)
    optim.allocate_state(optimizer, parameters_of(optimizer))
    loss, history = Loss(objective, spec), []

    def update(batches: list[Batch], lr: float, seed: int) -> tuple[float, int, float]:
        """Returns the loss's sum and count, and the gradient's norm."""
        # One row at a time, so that it fits wherever the run itself does.
        rows = [row for batch in batches for row in batch.split(1)]
        counts = {t: sum(loss.counts(row)[t] for row in rows) for t in loss.weights}
        total = 0.0
        for row in rows:
            sums = loss.sums(model, row.to(device), objective.reference_sums)
            terms = [w * sums[t] / max(counts[t], 1) for t, w in loss.weights.items()]
            torch.stack(terms).sum().backward()
            total += sums["loss"].item()
        norm = _clip(model, optim.config.grad_clip or torch.inf)
        fill_missing_gradients(optimizer)
        set_learning_rate(optimizer, lr)
        seed_rounding(optimizer, seed)
        optimizer.step()
        optimizer.zero_grad()
        return total, counts["loss"], norm

    with closing(run.loader(world, run.plan.global_batch)) as loader:
        for step, lr in enumerate(rates, 1):
            updates = enumerate(objective.updates(next(loader), step))
            results = [update(batches, lr, run.rounding_seed(step, n)) for n, batches in updates]
            totals, counts, norms = zip(*results, strict=True)
            history.append((sum(totals) / max(sum(counts), 1), max(norms)))
    weights = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    return Trajectory(torch.tensor(history, dtype=torch.float64), weights, samples)


def _in_fp32(run: Run) -> WeightSource:
    """The first weights as the run rounds them. The reference then rounds with the run's noise."""
    stored = as_stored(run.first_weights(), run.plan.model)

    def weight(name: str, shape: torch.Size) -> Tensor:
        tensor = stored(name, shape)
        return tensor.float() if tensor.is_floating_point() else tensor

    return weight


def _clip(model: torch.nn.Module, limit: float) -> float:
    """Returns the norm. On a CPU, torch's own is off by more than the tolerance, and sum is not."""
    gradients = (p.grad for p in model.parameters() if p.grad is not None)
    norm = math.sqrt(sum(gradient.square().sum().item() for gradient in gradients))
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), limit, torch.tensor(norm))
    return norm


def _train(run: Run, rates: list[float], samples: dict[int, list[Episode]]) -> Tensor:
    def update(batches: list[Batch], lr: float, seed: int) -> StepResult:
        batches = [part for batch in batches for part in batch.split(run.plan.micro_batch)]
        for _ in range(_ATTEMPTS_PER_STEP):  # fp16 skips steps until its loss scale settles
            result = accumulate_and_update(run.backend, run.loss, batches, lr, seed=seed)
            if result.applied:
                break
        return result

    run.allocate(partial(_Replay.within, samples))
    history = []
    with closing(run.loader()) as loader:
        for step, lr in enumerate(rates, 1):
            updates = enumerate(run.loss.objective.updates(next(loader), step))
            results = [update(batches, lr, run.rounding_seed(step, n)) for n, batches in updates]
            metrics = StepResult.of_updates(results).metrics(run.loss, run.world)
            history.append((metrics["loss"], metrics["grad_norm"]))
    return torch.tensor(history, dtype=torch.float64)


def _weight_differences(run: Run, expected: dict[str, Tensor]) -> dict[str, float]:
    names, first = {weight_key(name): name for name in expected}, _in_fp32(run)
    error = moved = largest = 0.0
    for key, actual in run.backend.gather_state(weight_key("")):
        if name := names.get(key):
            actual, expected[name] = actual.float(), expected[name].float()
            error += (actual - expected[name]).square().sum().item()
            moved += (expected[name] - first(name, actual.shape)).square().sum().item()
            largest = max(largest, (actual - expected[name]).abs().max().item())
    return {"weights": math.sqrt(error / max(moved, 1e-30)), "largest_weight": largest}
