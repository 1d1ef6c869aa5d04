"""The training loop."""

from contextlib import closing
from dataclasses import replace

import torch

from mindtrain.checkpoint.manifest import Position
from mindtrain.console import progress
from mindtrain.optim.schedule import learning_rate
from mindtrain.training.batching import global_batch
from mindtrain.training.recorder import Recorder
from mindtrain.training.recovery import Stepper
from mindtrain.training.run import Run


def train(run: Run, recorder: Recorder) -> Position:
    """Between records, nothing here waits for the device."""
    config, world, position = run.config, run.backend.world, run.start
    stepper = Stepper(run)
    skipped = torch.tensor(position.skipped_steps, device=world.device)

    def show(share_done: float) -> None:
        report(position.step + share_done, recorder.note)

    with (
        closing(run.batches(world, stepper.micro_batch)) as batches,
        progress("training", run.last_step, position.step) as report,
    ):
        for step in range(position.step + 1, run.last_step + 1):
            lr = learning_rate(config.optim, step, run.total_steps)
            outcome = stepper.take(step, next(batches), lr, show)
            skipped += (~outcome.applied).to(world.device)
            position = replace(
                position,
                step=step,
                cursor=position.cursor + global_batch(config.train),
                tokens=position.tokens + outcome.counts["loss"],
            )

            first, last = step == run.start.step + 1, step == run.last_step
            evaluating = last or _due(step, config.train.eval_every)
            saving = last or _due(step, config.checkpoint.every)
            if first or evaluating or saving or _due(step, config.tracking.log_every):
                position = replace(position, skipped_steps=int(skipped))
                recorder.log(position, outcome, lr)
            if first:
                recorder.compare_memory(stepper.plan)
            if evaluating:
                recorder.evaluate(position, stepper.micro_batch)
            if saving:
                recorder.save(position)
    return position


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
