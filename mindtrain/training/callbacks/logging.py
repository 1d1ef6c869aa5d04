"""Records for the console, for the run's folder and for the tracker. Only the first rank writes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from mindtrain.checkpoint.folders import NATIVE_OPTIONS
from mindtrain.console import format_bytes, format_duration, format_perplexity, listening, say
from mindtrain.planning import report
from mindtrain.tracking.comparison import History
from mindtrain.tracking.config import TrackingConfig
from mindtrain.tracking.metrics_file import Record, append_record
from mindtrain.tracking.plots import PICTURE, draw
from mindtrain.tracking.status import RunReport
from mindtrain.tracking.trackers import Tracker, open_tracker
from mindtrain.training.callbacks.base import Callback, is_due
from mindtrain.training.description import describe_run
from mindtrain.training.metrics import LazyRecord
from mindtrain.training.run import Run

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer


class Logger(Callback):
    takes_lazy_records = True

    def __init__(self, config: TrackingConfig, also_every: Iterable[int]) -> None:
        """`also_every` are the intervals of saving and evaluating, whose steps are logged too."""
        self._config, self._intervals = config, (config.log_every, *also_every)
        self._tracker = Tracker()
        self._report: RunReport | None = None

    def on_start(self, trainer: Trainer) -> None:
        run = trainer.run
        if trainer.rank == 0:
            self._start_report(trainer)
            sections = run.settings | _write_native_options(run)
            params = {f"{s}.{k}": v for s, values in sections.items() for k, v in values.items()}
            self._tracker = open_tracker(self._config, run.out_dir, params, trainer.step)
            trainer.resources.push(partial(self._close_tracker, trainer))
            self.log_text("config.yaml", run.config_yaml, trainer.step)
            plan = report.itemised(run.plan) if run.plan.is_traceable else ""
            self.log_text("memory_plan.txt", f"{describe_run(run)}\n\n{plan}\n", trainer.step)
        compiling = " The first step also compiles the model." if run.backend.config.compile else ""
        say(f"Training.{compiling}")
        trainer.meter.restart_timer(trainer.position)

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        run, meter, step = trainer.run, trainer.meter, trainer.step
        is_first = step == run.start.step + 1
        is_regular = any(is_due(step, interval) for interval in self._intervals)
        if not (is_first or is_regular or trainer.is_last_step):
            return
        record.get("loss")  # Reading it waits for the device, whose time counts too.
        seconds_left = meter.seconds_left(step)
        meter.time_left = f"{format_duration(seconds_left)} left"
        meter.restart_timer(trainer.position)
        self._write(trainer, record.data, _training_line(trainer, record))
        if self._report:
            self._report.update(
                step=step, total_steps=trainer.total_steps, seconds_left=seconds_left
            )
        if is_first and trainer.rank == 0:  # the first step takes as much memory as any later one
            say(_memory_line(run, record))
            if run.backend.compiler.failed:
                _write_native_options(run)

    def on_evaluate(self, trainer: Trainer, record: dict[str, Any]) -> None:
        self._write(trainer, record, _evaluation_line(record))

    def on_end(self, trainer: Trainer) -> None:
        if not trainer.divergence:
            self._tracker.status = "FINISHED" if trainer.is_finished else "KILLED"
        if trainer.rank > 0 or not self._config.picture:
            return
        folder = trainer.out_dir
        try:
            draw([History.read(folder, folder.resolve().name, {})], folder / PICTURE)
        except Exception as error:  # the run itself is saved, and has not failed
            say(f"Could not draw {folder / PICTURE}: {error}.")
        else:
            self._tracker.log_picture(folder / PICTURE)

    def log_text(self, name: str, text: str, step: int) -> None:
        self._tracker.log_text(name, text, step)

    def log_sample(self, prompt: str, text: str, step: int) -> None:
        self.log_text(f"samples/step-{step:08d}.txt", f"prompt: {prompt}\nmodel: {text}\n", step)
        if self._report:
            self._report.add_sample(step, prompt, text)

    def _start_report(self, trainer: Trainer) -> None:
        self._report = files = RunReport(trainer.out_dir)
        files.log(describe_run(trainer.run))
        files.update(step=trainer.step, total_steps=trainer.total_steps)

        def end(kind: Any, error: BaseException | None, traceback: Any) -> None:
            if isinstance(error, Exception):
                files.fail(str(error) or type(error).__name__)
            elif trainer.divergence:
                files.fail(trainer.divergence)
            else:
                is_finished = trainer.is_finished and not error
                files.update(state="finished" if is_finished else "stopped", step=trainer.step)

        trainer.resources.push(end)
        trainer.resources.enter_context(listening(files.log))

    def _write(self, trainer: Trainer, record: Record, line: str) -> None:
        # A user's callback may have added tensors.
        record = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in record.items()}
        trainer.latest_metrics |= record
        if trainer.rank == 0:
            append_record(trainer.out_dir, record)
            self._tracker.log(record)
            say(line)

    def _close_tracker(self, trainer: Trainer, kind: Any, error: Any, traceback: Any) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._tracker.status = "KILLED"
            self._tracker.leave()
        else:
            self._tracker.close(is_hurried=trainer.interrupted)


def _write_native_options(run: Run) -> dict[str, dict[str, Any]]:
    """Records what a budget, a launcher and the machine made of the config, and returns that."""
    backend, settings = run.backend, run.backend.config
    in_effect = {
        "backend": settings.name,
        "devices": run.world.size,
        "precision": settings.precision,
        "compile": settings.compile and not backend.compiler.failed,
        "deterministic": settings.deterministic,
        "batch_size": run.plan.micro_batch,
        "grad_accum": run.plan.accumulation,
        "grad_checkpointing": settings.grad_checkpointing,
        "recompute_layers": settings.recompute_layers,
        "offload": settings.offload,
        "step_in_backward": settings.step_in_backward,
        "offload_activations": settings.offload_activations,
    }
    sections: dict[str, dict[str, Any]] = {
        "kernels": backend.kernels.names(),
        "in_effect": in_effect,
    }
    options = {"backend": settings.name, **backend.native_options(), **sections}
    (run.out_dir / NATIVE_OPTIONS).write_text(json.dumps(options, indent=2) + "\n")
    return sections


def _training_line(trainer: Trainer, record: Mapping[str, Any]) -> str:
    figure = f"loss {record['loss']:.4f}"
    if trainer.run.collector:  # A policy's loss says nothing about its progress.
        figure = f"reward {record['reward']:.3f} ± {record['reward_std']:.3f}"
    parts = [
        f"step {record['step']}/{trainer.total_steps}",
        f"{figure}  {record['tokens_per_s']:,.0f} target tokens/s  {trainer.meter.time_left}",
        f"grad norm {record['grad_norm']:.3f}  lr {record['lr']:.2e}",
        trainer.run.loss.objective.describe(record),
    ]
    if "mfu" in record:
        parts.append(f"{record['mfu']:.0%} of the peak rate")
    if "expert_load" in record:
        parts.append("experts " + " ".join(f"{share:.0%}" for share in record["expert_load"][:8]))
    if record["skipped_steps"]:
        parts.append(f"{record['skipped_steps']} skipped so far (gradient not finite)")
    return "  ".join(filter(None, parts))


def _evaluation_line(record: Record) -> str:
    memory = format_bytes(record["peak_memory_bytes"])
    if "peak_reserved_bytes" in record:
        memory += f" allocated, {format_bytes(record['peak_reserved_bytes'])} reserved"
    if "val_reward" in record:
        parts = [f"{k.partition('/')[2]} {v:.3f}" for k, v in record.items() if "val_reward/" in k]
        each = f" ({', '.join(parts)})" if len(parts) > 1 else ""
        return (
            f"step {record['step']}  held-out reward {record['val_reward']:.3f}{each} on "
            f"{record['val_prompts']:,} prompts  length {record['val_completion_length']:.1f}  "
            f"cut off {record['val_truncated_share']:.0%}  peak memory {memory}"
        )
    accuracy = f"accuracy {record['val_accuracy']:.0%}  " if "val_accuracy" in record else ""
    return (
        f"step {record['step']}  held-out loss {record['val_loss']:.4f}  {accuracy}"
        f"perplexity {format_perplexity(record['val_perplexity'])}  "
        f"{record['val_bpb']:.3f} bits per byte  "
        f"peak memory {memory}"
    ) + "".join(
        f"\n  {loss:.4f}  {record[f'val_bpb/{source}']:.3f} bits per byte  on {source}"
        for key, loss in record.items()
        if (source := key.partition("val_loss/")[2]) and f"val_bpb/{source}" in record
    )


def _memory_line(run: Run, record: Mapping[str, Any]) -> str:
    measured = format_bytes(record["peak_memory_bytes"])
    if not run.plan.is_traceable:
        return f"memory: measured {measured}. `mindtrain plan` says why it was not predicted."
    if "peak_reserved_bytes" in record:
        return (
            f"memory: predicted {format_bytes(run.plan.tensor_bytes)} of tensors, measured "
            f"{measured} ({format_bytes(record['peak_reserved_bytes'])} reserved)"
        )
    predicted = format_bytes(run.plan.peak_bytes)
    return f"memory: predicted {predicted}, measured {measured} for the process"
