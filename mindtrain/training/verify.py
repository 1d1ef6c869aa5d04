"""A few steps of the user's settings, beside plain training on the same rows."""

import math
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.memory import release_cached_memory
from mindtrain.backends.process_settings import matmul_precision
from mindtrain.backends.registry import open_backend
from mindtrain.backends.transforms import evaluating
from mindtrain.backends.world import World
from mindtrain.checkpoint import keys
from mindtrain.config.schema import Config
from mindtrain.console import say
from mindtrain.data.prepare import check_sources
from mindtrain.kernels.hardware import detect_hardware
from mindtrain.model.weights import load_model
from mindtrain.optim.schedule import learning_rate
from mindtrain.training.batching import global_batch
from mindtrain.training.reference import Trajectory, train_plainly
from mindtrain.training.run import Run, assemble
from mindtrain.training.step import train_step
from mindtrain.training.summary import summary

# Adam turns a rounding error in a gradient near zero into a whole step for that weight, so the
# weights are compared as one vector, against the distance that they have moved.
_EXACT = {"loss": 1e-4, "grad_norm": 1e-4, "weights": 1e-2}
_REDUCED = {"loss": 2e-2, "grad_norm": 2e-2, "weights": 0.25}
_FP8 = {"loss": 5e-2, "grad_norm": 0.1, "weights": 0.5}
_ATTEMPTS_PER_STEP = 20


def verify(config: Config, steps: int) -> dict[str, Any]:
    """`ok`, and the largest differences with their limits. Writes nothing."""
    check_sources(config.data)
    if config.model.dropout:
        say("Dropout is off here: its masks depend on how a batch is divided.")
    with open_backend(config.backend) as backend:
        run, world = assemble(config.changed("model", dropout=0.0), backend), backend.world
        backend = run.backend
        say(summary(run))
        # Early warm-up steps would move the weights by no more than their own rounding.
        rates = [
            max(
                config.optim.lr / 10, learning_rate(config.optim, step, max(steps, run.total_steps))
            )
            for step in range(1, steps + 1)
        ]
        plain = _reference(run, rates) if world.rank == 0 else None
        world.barrier()
        say(f"Training {steps} steps with your settings.")
        losses, norms = _train(run, rates)
        weights = _weight_differences(run, plain)
        limits = _limits(backend.config)
        return world.on_first_rank(lambda: _verdict(plain, losses, norms, weights, limits))


def _limits(config: BackendConfig) -> dict[str, float]:
    if config.precision == "fp8":
        return _FP8
    return _EXACT if config.precision == "fp32" and not config.tf32 else _REDUCED


def _reference(run: Run, rates: list[float]) -> Trajectory:
    def train_on(device: torch.device) -> Trajectory:
        say(f"Training {len(rates)} steps of plain fp32 on {device}.")
        world = World(device, hardware=replace(detect_hardware(device), has_triton=False))
        with (
            matmul_precision("highest"),
            closing(run.batches(world, global_batch(run.config.train))) as steps,
        ):
            pairs = ((batch, lr) for lr, (batch,) in zip(rates, steps, strict=False))
            model = load_model(run.blueprint.model, run.blueprint.weights, device)
            run.start_objective(lambda: evaluating(model, BackendConfig()), world, torch.float32)
            return train_plainly(model, run.blueprint, run.objective, pairs)

    try:
        trajectory = train_on(run.backend.world.device)
    except torch.OutOfMemoryError:
        trajectory = None
    release_cached_memory()
    return trajectory or train_on(torch.device("cpu"))


def _train(run: Run, rates: list[float]) -> tuple[list[float], list[float]]:
    run.allocate()
    records = []
    with closing(run.batches(run.backend.world, run.blueprint.micro_batch)) as steps:
        for lr, batches in zip(rates, steps, strict=False):
            for _ in range(_ATTEMPTS_PER_STEP):  # fp16 skips steps until its loss scale settles
                outcome = train_step(run.backend, run.objective, batches, lr)
                if outcome.applied:
                    break
            records.append(outcome.metrics(run.objective, run.backend.world))
    return [record["loss"] for record in records], [record["grad_norm"] for record in records]


def _weight_differences(run: Run, plain: Trajectory | None) -> dict[str, float]:
    names = {keys.weight(name): name for name in plain.weights} if plain else {}
    error = moved = largest = 0.0
    for key, actual in run.backend.export_state():
        if plain and key in names:
            expected = plain.weights[names[key]]
            error += (actual - expected).square().sum().item()
            moved += (
                (expected - run.blueprint.weights(names[key], expected.shape)).square().sum().item()
            )
            largest = max(largest, (actual - expected).abs().max().item())
    return {"weights": math.sqrt(error / max(moved, 1e-30)), "largest_weight": largest}


def _verdict(
    plain: Trajectory | None,
    losses: list[float],
    norms: list[float],
    weights: dict[str, float],
    limits: dict[str, float],
) -> dict[str, Any]:
    assert plain
    differences = weights | {  # torch's max, unlike Python's, does not lose a NaN
        "loss": (_exact(losses) - _exact(plain.losses)).abs().max().item(),
        "grad_norm": (_exact(norms) / _exact(plain.grad_norms) - 1).abs().max().item(),
    }
    ok = all(differences[name] <= limit for name, limit in limits.items())
    named = {f"{name}_difference": value for name, value in differences.items()}
    return {"ok": ok, "steps": len(losses), **named, "limits": limits}


def _exact(values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float64)
