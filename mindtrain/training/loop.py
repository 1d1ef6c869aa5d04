"""The training loop."""

from contextlib import closing
from dataclasses import replace

from mindtrain.checkpoint.manifest import Position
from mindtrain.console import progress, say
from mindtrain.optim.schedule import learning_rate
from mindtrain.training.batching import global_batch
from mindtrain.training.recorder import Recorder
from mindtrain.training.recovery import Stepper
from mindtrain.training.run import Run
from mindtrain.training.saving import Saver
from mindtrain.training.stopping import SkippedSteps, StopRequests


def train(run: Run, recorder: Recorder, saver: Saver, stop: StopRequests) -> Position:
    """Between records, nothing here waits for the device."""
    config, world, position = run.config, run.backend.world, run.start
    stepper = Stepper(run)
    skipped = SkippedSteps(position.skipped_steps, world.device, run.backend.config.precision)

    def show(share_done: float) -> None:
        report(position.step + share_done, recorder.note)

    with (
        closing(run.batches(world, stepper.micro_batch)) as batches,
        progress("training", run.last_step, position.step) as report,
    ):
        for step in range(position.step + 1, run.last_step + 1):
            lr = learning_rate(config.optim, step, run.total_steps)
            outcome = stepper.take(step, next(batches), lr, show)
            skipped.add(outcome.applied)
            position = replace(
                position,
                step=step,
                cursor=position.cursor + global_batch(config.train),
                tokens=position.tokens + outcome.counts["targets"],
            )
            saver.check()

            first, last = step == run.start.step + 1, step == run.last_step
            ending = stop.agreed() or last
            evaluating = last or (is_due(step, config.train.eval_every) and not ending)
            saving = ending or is_due(step, config.checkpoint.every)
            if not (first or evaluating or saving or is_due(step, config.tracking.log_every)):
                continue

            position = replace(position, skipped_steps=skipped.total)
            recorder.log(position, outcome, lr)
            skipped.stop_if_stuck()
            with recorder.off_the_clock():
                if first:
                    recorder.compare_memory(stepper.plan)
                    recorder.note_failed_compilation()
                if skipped.recovered:
                    saver.remove_surplus(wait=saving)
                if saving and (skipped.recovered or ending):  # first, as evaluating can be long
                    saver.save(position, wait=ending)
                sound = evaluating and recorder.evaluate(position, stepper.micro_batch)
                if last and sound and skipped.recovered:
                    saver.remove_surplus(wait=True)
            if ending and not skipped.recovered:
                say("Warning: the last gradient was not finite, so the run may have diverged.")
            if ending:
                break
    return position


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
