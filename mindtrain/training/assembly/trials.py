"""Timing a few steps of a run that is then thrown away."""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import closing

import torch

from mindtrain.backends.base import Backend
from mindtrain.backends.memory import release_cached_memory, reset_peak_memory
from mindtrain.config.schema import Config
from mindtrain.console import quietly, say
from mindtrain.data.loading.batch import Batch
from mindtrain.objectives.loss import Loss
from mindtrain.planning import report
from mindtrain.planning.speed import Timing
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.metrics import StepResult
from mindtrain.training.run import Run

Step = Callable[[Backend, Loss, list[Batch], float], StepResult]  # the trainer's
_SHARE_OF_THE_TIME, _MOST_SECONDS = 0.008, 15
_LEAST_STEPS = 3


def time_a_step(
    inputs: Inputs, assemble: Callable[[Inputs], Run], step: Step, config: Config
) -> Timing:
    """This is collective."""
    say(f"Timing {config.model.preset}.")
    trial = copy.copy(inputs)
    trial.objective = inputs.make_objective()
    trial.configure(config)
    with quietly():
        timing = _time(assemble(trial), step, config)
    if config.backend.compile:  # After a second size, the compiler would stop fixing the shapes.
        torch.compiler.reset()
    release_cached_memory()
    reset_peak_memory()
    return timing


def _time(run: Run, step: Step, config: Config) -> Timing:
    def seconds(rows: int | None = None) -> float:
        began = time.perf_counter()
        for batches in run.loss.objective.updates(next(loader), 1):
            batches = [part for batch in batches for part in batch.split(run.plan.micro_batch)]
            batches = [batch.split(rows)[0] for batch in batches] if rows else batches
            result = step(run.backend, run.loss, batches, run.learning_rate(1))
        result.grad_norm.item()  # It waits for the device.
        return time.perf_counter() - began

    times: list[float] = []
    enough = min(_MOST_SECONDS, _SHARE_OF_THE_TIME * config.train.train_for_seconds)
    # A compiled run would compile again for single rows, and is long enough to have large steps.
    has_floor = run.world.device.type != "cpu" and not run.backend.config.compile
    # More rows are free only while they go into one micro-batch.
    may_grow = bool(config.memory.budget) and "train.batch_size" not in config.given
    has_floor = has_floor and may_grow and run.plan.accumulation == 1
    with report.explaining_out_of_memory(lambda: run.plan), closing(run.loader()) as loader:
        run.allocate()
        while run.world.any(len(times) < _LEAST_STEPS or sum(times[1:]) < enough):
            times.append(seconds())
        floor = min(seconds(rows=1) for _ in range(_LEAST_STEPS)) if has_floor else 0.0
    run.backend.close()
    return Timing(statistics.median(times[1:]), floor)  # The first also compiles.
