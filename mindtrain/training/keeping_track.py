"""What a run records of itself at its start and its end, in its folder and its tracker."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mindtrain.checkpoint.folders import NATIVE_OPTIONS
from mindtrain.config.schema import flatten
from mindtrain.console import say
from mindtrain.planning import report
from mindtrain.tracking.comparison import History
from mindtrain.tracking.plots import PICTURE, draw
from mindtrain.tracking.trackers import Tracker, open_tracker
from mindtrain.training.run import Run
from mindtrain.training.summary import summary


def write_native_options(run: Run, folder: Path) -> None:
    backend = run.backend
    options = {"backend": backend.config.name, **backend.native_options(run.blueprint)}
    options |= {
        "kernels": backend.kernels(run.blueprint).names(),
        "in_effect": settings_in_effect(run),
    }
    (folder / NATIVE_OPTIONS).write_text(json.dumps(options, indent=2) + "\n")


def settings_in_effect(run: Run) -> dict[str, Any]:
    """What a budget, a launcher and the machine made of the config."""
    real, blueprint = run.backend.config, run.blueprint
    return {
        "backend": real.name,
        "devices": run.backend.world.size,
        "precision": real.precision,
        "compile": real.compile and not run.backend.compiler.failed,
        "deterministic": real.deterministic,
        "batch_size": blueprint.micro_batch,
        "grad_accum": blueprint.accumulation,
        "grad_checkpointing": real.grad_checkpointing,
        "recompute_layers": real.recompute_layers,
    }


@contextmanager
def tracking(run: Run, folder: Path) -> Iterator[Tracker]:
    """The caller sets its `status`."""
    if run.backend.world.rank:
        yield Tracker()
        return
    config, step = run.config, run.start.step
    kernels = run.backend.kernels(run.blueprint).names()
    params = flatten(
        config.saved_settings() | {"in_effect": settings_in_effect(run), "kernels": kernels}
    )
    tracker = open_tracker(config.tracking, folder, params, step)
    tracker.log_text("config.yaml", config.to_yaml(), step)
    tracker.log_text("memory_plan.txt", f"{summary(run)}\n\n{report.itemised(run.plan)}\n", step)
    is_hurried = False
    try:
        yield tracker
        if config.tracking.picture:
            _leave_picture(folder, tracker)
    except KeyboardInterrupt:
        tracker.status, is_hurried = "KILLED", True
        raise
    finally:
        tracker.close(is_hurried)


def _leave_picture(folder: Path, tracker: Tracker) -> None:
    try:
        draw([History.read(folder, folder.resolve().name, {})], folder / PICTURE)
    except Exception as error:  # the run itself is saved, and has not failed
        say(f"Could not draw {folder / PICTURE}: {error}.")
    else:
        tracker.log_picture(folder / PICTURE)
