"""The pass in which DPO and KTO score their data. It can be stopped, and goes on from there."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from mindtrain.checkpoint.folders import SCORES
from mindtrain.console import say
from mindtrain.data.loading.batch import Batch
from mindtrain.data.storage.cache import hash_of
from mindtrain.training.callbacks.stopping import AT_THE_TIME_LIMIT, ON_A_SIGNAL, Signals
from mindtrain.training.run import Run, ScoringStopped
from mindtrain.training.run_folder import write_config

_VERSION = "1"
_SECONDS_BETWEEN_SAVES = 60


def batches_to_score(run: Run, deadline: float | None, scores: Tensor) -> Iterator[Batch]:
    """Yields the batches that have no scores yet. The caller fills `scores` in as they come."""
    world, total = run.world, len(run.data.train) + len(run.data.val)
    done, earlier = world.on_first_rank(lambda: _read(run))
    if earlier is not None:
        say(f"Going on after the {done:,} of {total:,} rows that were scored before.")
        if world.data_rank == 0:  # The ranks' scores are summed.
            scores.copy_(earlier)

    def save() -> None:
        summed = world.data_sum(scores.clone())
        world.on_first_rank(lambda: _write(run, done, summed))

    saved_at, is_late = time.monotonic(), False
    with ExitStack() as handlers:
        signals = Signals(handlers, world.rank)
        for batch, done_with_it in run.all_batches(world, start=done):
            yield batch
            done, now = done_with_it, time.monotonic()
            votes = world.sum_counts(
                {
                    "signal": bool(signals.first_at),
                    "late": now > (deadline or math.inf),
                    "due": now - saved_at > _SECONDS_BETWEEN_SAVES,
                }
            )
            if (is_late := votes["late"] > 0) or votes["signal"]:
                break
            if votes["due"]:
                save()
                saved_at = now
        save()
    if (is_signalled := world.any(bool(signals.first_at))) or is_late:
        reason = ON_A_SIGNAL if is_signalled else AT_THE_TIME_LIMIT
        raise ScoringStopped(f"{reason}, with {done:,} of {total:,} rows scored", is_signalled)


def _key(run: Run) -> str:
    """All that the scores depend on, rounding aside."""
    source, settings = run.source and run.source.name, run.settings
    weights = source, run.seed, settings["model"], settings["optim"]["param_dtype"]
    return hash_of(_VERSION, run.data.train.fingerprint, weights, run.backend.config.precision)


def _read(run: Run) -> tuple[int, Tensor | None]:
    with suppress(OSError, SafetensorError), safe_open(run.out_dir / SCORES, "pt") as file:
        if (notes := file.metadata() or {}).get("key") == _key(run):
            return int(notes["rows"]), file.get_tensor("scores")
    return 0, None


def _write(run: Run, rows: int, scores: Tensor) -> None:
    notes = {"version": _VERSION, "key": _key(run), "rows": str(rows)}
    write_config(run.out_dir, run.config_yaml)  # `--resume` then has the settings.
    partial = run.out_dir / f".{SCORES}.partial"
    partial.write_bytes(safetensors.torch.save({"scores": scores}, notes))
    partial.replace(run.out_dir / SCORES)
