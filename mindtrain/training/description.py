"""What a run says of itself, at its start and at its end."""

import shlex
from pathlib import Path

from mindtrain.backends.devices import describe_device
from mindtrain.backends.launcher import Launch
from mindtrain.console import say
from mindtrain.model.family import depth_of
from mindtrain.planning import report
from mindtrain.planning.recipe import MOST_REPEATS
from mindtrain.training.run import Run

_MANY_PASSES = 4.5


def describe_run(run: Run, folder: Path | None = None) -> str:
    plan, world, train = run.plan, run.world, run.data.train
    settings, optim, rows = run.backend.config, plan.optimizer.config, plan.global_batch
    filler_rows = plan.micro_batch * plan.accumulation * world.data_size - rows
    filler = f" - {filler_rows} filler row(s)" if filler_rows else ""
    devices = f"devices {world.size}"
    if world.row_ranks > 1:
        devices = f"{world.data_size} group(s) of {world.row_ranks} devices"
    warmup = run.schedule.warmup_steps
    unreached = ", so it never reaches that rate" if warmup > run.total_steps else ""
    flags = {
        "activations offloaded": settings.offload_activations,
        "TF32": settings.tf32,
        "compiled": settings.compile,
        "deterministic": settings.deterministic,
    }
    switches = ", ".join([settings.precision, *(name for name, is_on in flags.items() if is_on)])
    layers = settings.recompute_layers
    lines = {
        "model": report.describe_model(plan),
        "data": f"{train.tokens:,} tokens to train on, {run.data.val.tokens:,} held out"
        + _describe_objective(run),
        "batch": f"batch {plan.micro_batch} × length {plan.length} × accumulation "
        f"{plan.accumulation} × {devices}{filler} = "
        f"{rows * plan.length:,} tokens a step",
        "schedule": f"{run.total_steps:,} steps ({_total_rows(run) / len(train):.2f} epochs), "
        f"{plan.optimizer.name} at {optim.lr:g}, {optim.schedule} after {warmup} warm-up "
        f"steps{unreached}",
        "device": f"{describe_device(world.device)}, {switches}, checkpointing "
        + settings.grad_checkpointing
        + (f" on the first {layers} block(s)" if layers else ""),
        "kernels": report.describe_kernels(plan),
        "backend": report.describe_backend(plan),
    }
    if run.reinforcement:
        lines |= run.reinforcement.summary(plan, run.data, devices)
    if folder:
        lines["folder"] = str(folder)
    if run.resumed:
        lines["resuming"] = f"after step {run.start.step}, from {run.resumed.folder}"
    elif run.source:
        lines["weights"] = f"from {run.source.name}"
    return "\n".join(f"{label:<9}{text}" for label, text in lines.items())


def _describe_objective(run: Run) -> str:
    rows, name = run.data.train, run.components.get("objective")
    filled = f", rows {rows.tokens / (len(rows) * rows.length):.0%} full" if rows.is_packed else ""
    sources = "".join(f" from {source.name}" for source in run.extra_models.values())
    is_plain = run.loss.objective.data_kind == "text" and not name
    return "" if is_plain else f"{filled}; {name or run.settings['objective']['name']}{sources}"


def warn_of_repeats(run: Run) -> None:
    if run.reinforcement:  # Each visit to a prompt has new samples.
        return
    passes = run.data.train.passes(_total_rows(run))
    names = run.settings["data"]["paths"] if len(passes) > 1 else ["its data"]
    # The tuned family's weight decay follows the repeats.
    is_tuned = depth_of(run.plan.model.name) and run.settings["data"]["shift_rows"]
    for name, count in zip(names, passes, strict=True):
        if count > (MOST_REPEATS + 0.5 if is_tuned else _MANY_PASSES):
            say(
                f"Warning: this run repeats {name} {count:,.0f} times, and the model will "
                "memorise it. Add data, or shorten the run."
            )


def _total_rows(run: Run) -> int:
    return run.start.cursor + (run.total_steps - run.start.step) * run.plan.global_batch


def closing_message(run: Run, step: int, stop_reason: str, is_finished: bool) -> str:
    where = shlex.quote(str(run.out_dir))
    if not is_finished:
        stopped = f"Stopped after step {step} {stop_reason}".rstrip()
        if step == run.start.step:  # nothing new was saved
            if not run.resumed:
                return f"{stopped}. To start again, add --resume --out-dir {where}"
            where = shlex.quote(str(run.resumed.folder))
        if run.components:
            return f"{stopped}. To go on, run it again with `resume` set to {where}"
        return f"{stopped}. To go on: {Launch.detect().program} fit --resume {where}"
    if "model" in run.components:
        return f"Done. Open it with mindtrain.load({str(run.out_dir)!r}, model=YOUR_SPEC)"
    if run.settings["objective"]["name"] == "reward" and "objective" not in run.components:
        return f"Done. To train against it, give --objective grpo or ppo, and --reward {where}"
    if run.data.train.is_packed and run.tokenizer.chat_template:
        return f"Done. Try it: mindtrain chat --checkpoint {where}"
    return f'Done. Try it: mindtrain generate --checkpoint {where} --prompt "The"'
