"""A whole run, from its config to its last checkpoint."""

import shlex
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mindtrain.backends.launcher import Launch
from mindtrain.backends.registry import open_backend
from mindtrain.checkpoint.manifest import Position
from mindtrain.config.schema import Config
from mindtrain.console import say
from mindtrain.data.prepare import check_sources
from mindtrain.planning import report
from mindtrain.tracking.metrics_file import Record, read_metrics
from mindtrain.tracking.trackers import check_tracker
from mindtrain.training.keeping_track import tracking, write_native_options
from mindtrain.training.loop import is_due, train
from mindtrain.training.recorder import Recorder
from mindtrain.training.recovery import explaining_out_of_memory
from mindtrain.training.run import Run, assemble
from mindtrain.training.run_folder import claim_run_folder
from mindtrain.training.saving import Saver
from mindtrain.training.stopping import StopRequests
from mindtrain.training.summary import summary, warn_of_repeats


def fit(config: Config) -> dict[str, Any]:
    """Returns the run folder, whether the run is finished, and the latest value of each metric."""
    began = time.monotonic()
    check_tracker(config.tracking)
    # A resumed run needs only the checkpoint's copy of its tokenizer.
    check_sources(replace(config.data, tokenizer=None) if config.checkpoint.resume else config.data)
    with open_backend(config.backend) as backend, ExitStack() as held:
        world = backend.world
        folder = world.on_first_rank(lambda: held.enter_context(claim_run_folder(config)))
        result = {"out_dir": str(folder.path)}
        run = assemble(config, backend, folder.resume_from)
        owed = world.on_first_rank(lambda: _owes_evaluation(run, folder.history))
        if run.start.step >= run.last_step and not owed:
            say(
                f"{folder.resume_from} is already at step {run.start.step}: nothing to do. "
                "Raise --train-steps, --epochs or --stop-after to go on."
            )
            latest = {k: v for record in read_metrics(folder.history) for k, v in record.items()}
            finished = run.start.step >= run.total_steps
            return {"out_dir": str(folder.history)} | latest | {"finished": finished}
        say(summary(run, folder.path))
        warn_of_repeats(run)
        if config.memory.report and world.rank == 0:
            say(f"\n{report.itemised(run.plan)}\n\n{report.modes_table(run.plan)}\n")
        held.enter_context(explaining_out_of_memory(run.plan))
        run.allocate()
        world.on_first_rank(lambda: folder.begin(run.config, run.start.step))
        world.on_first_rank(lambda: write_native_options(run, folder.path))
        limit = config.train.time_limit_seconds
        stop = StopRequests(world, began + limit if limit else None)
        with stop.listening():
            position, latest = _train_and_track(run, folder.path, stop, owed)
    where, finished = shlex.quote(str(folder.path)), position.step == run.total_steps
    if finished and run.data.train.is_packed:
        say(f"Done. Try it: mindtrain chat --checkpoint {where}")
    elif finished:
        say(f'Done. Try it: mindtrain generate --checkpoint {where} --prompt "The"')
    else:
        stopped = f"Stopped after step {position.step} {stop.reason}".rstrip()
        say(f"{stopped}. To go on: {Launch.detect().program} fit --resume {where}")
    return result | latest | {"finished": finished}


def _owes_evaluation(run: Run, history: Path) -> bool:
    """Whether the run was stopped between a save and the evaluation of the same step."""
    step, every = run.start.step, run.config.train.eval_every
    due = step > 0 and (step == run.total_steps or is_due(step, every))
    return due and not any(r["step"] == step and "val_loss" in r for r in read_metrics(history))


def _train_and_track(
    run: Run, folder: Path, stop: StopRequests, evaluate_first: bool
) -> tuple[Position, Record]:
    with tracking(run, folder) as tracker:
        recorder = Recorder(run, folder, tracker)
        if evaluate_first:
            with recorder.off_the_clock():
                recorder.evaluate(run.start, run.plan.micro_batch)
        say("Training." + " The first step also compiles the model." * run.backend.config.compile)
        with closing(Saver(run, folder)) as saver:
            position = train(run, recorder, saver, stop)
        tracker.status = "FINISHED" if position.step == run.total_steps else "KILLED"
    return position, recorder.latest
