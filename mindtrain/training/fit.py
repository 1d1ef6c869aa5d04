"""A whole run, from its config to its last checkpoint."""

import shlex
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from mindtrain.backends.launcher import Launch
from mindtrain.backends.registry import open_backend
from mindtrain.console import say
from mindtrain.data.prepare import check_sources
from mindtrain.planning import report
from mindtrain.tracking.metrics_file import read_records
from mindtrain.tracking.trackers import Tracker, open_tracker
from mindtrain.training.config import Config, flatten
from mindtrain.training.loop import train
from mindtrain.training.recorder import Recorder
from mindtrain.training.recovery import explaining_out_of_memory
from mindtrain.training.run import assemble
from mindtrain.training.run_folder import claim_run_folder
from mindtrain.training.summary import summary


def fit(config: Config) -> dict[str, Any]:
    """Returns the run folder and the latest value of each metric."""
    # A resumed run needs only the checkpoint's copy of its tokenizer.
    check_sources(replace(config.data, tokenizer=None) if config.checkpoint.resume else config.data)
    with open_backend(config.backend) as backend, ExitStack() as held:
        world = backend.world
        folder = world.on_first_rank(lambda: held.enter_context(claim_run_folder(config)))
        result = {"out_dir": str(folder.path)}
        run = assemble(config, backend, folder.resume_from)
        if run.start.step >= run.last_step:
            say(
                f"{folder.resume_from} is already at step {run.start.step}: nothing to do. "
                "Raise --train-steps, --epochs or --stop-after to go on."
            )
            latest = {k: v for record in read_records(folder.history) for k, v in record.items()}
            return {"out_dir": str(folder.history)} | latest
        say(summary(run, folder.path))
        if config.memory.report and world.rank == 0:
            say(f"\n{report.itemised(run.plan)}\n\n{report.modes_table(run.plan)}\n")
        held.enter_context(explaining_out_of_memory(run.plan))
        run.allocate()
        native = {"backend": run.backend.config.name, **run.backend.native_options(run.blueprint)}
        world.on_first_rank(lambda: folder.begin(run.config, run.start.step, native))
        params = flatten(run.config.saved_settings())
        tracker = (
            open_tracker(config.tracking, folder.path, params) if world.rank == 0 else Tracker()
        )
        status = "FAILED"
        try:
            recorder = Recorder(run, folder.path, tracker)
            say("Training." + " The first step also compiles the model." * backend.config.compile)
            position = train(run, recorder)
            status = "FINISHED" if position.step == run.total_steps else "KILLED"
        finally:
            tracker.close(status)
    where = shlex.quote(str(folder.path))
    if status == "FINISHED":
        say(f'Done. Try it: mindtrain generate --checkpoint {where} --prompt "The"')
    else:
        program = Launch.detect().program
        say(f"Stopped after step {position.step}. To go on: {program} fit --resume {where}")
    return result | recorder.latest
