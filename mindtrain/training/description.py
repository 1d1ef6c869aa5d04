"""What a run says of itself, at its start."""

from pathlib import Path

from mindtrain.backends.devices import describe_device
from mindtrain.console import format_quantity, say
from mindtrain.data.chat.packing import PackedRows
from mindtrain.model.family import depth_of
from mindtrain.planning import report
from mindtrain.planning.length import FEWEST_STEPS, MANY_PASSES, length_warnings, memorising
from mindtrain.planning.recipe import MOST_REPEATS
from mindtrain.training.run import Run


def describe_run(run: Run, folder: Path | None = None) -> str:
    plan, world, train = run.plan, run.world, run.data.train
    settings, optim, rows = run.backend.config, plan.optimizer.config, plan.global_batch
    filler_rows = plan.micro_batch * plan.accumulation * world.data_size - rows
    filler = f" - {filler_rows} filler row(s)" if filler_rows else ""
    devices = f"devices {world.size}"
    if world.row_ranks > 1:
        devices = f"{world.data_size} group(s) of {world.row_ranks} devices"
    warmup = run.schedule.warmup_steps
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
        "data": _describe_data(run) + _describe_objective(run),
        "batch": f"batch {plan.micro_batch} × length {plan.length} × accumulation "
        f"{plan.accumulation} × {devices}{filler} = "
        f"{rows * plan.length:,} tokens a step",
        "schedule": f"{run.total_steps:,} steps ({_total_rows(run) / len(train):.2f} epochs), "
        f"{plan.optimizer.name} at {optim.lr:g}, {optim.schedule} after "
        + format_quantity(warmup, "warm-up step"),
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


def _describe_data(run: Run) -> str:
    train, val = run.data.train, run.data.val
    if not (isinstance(train, PackedRows) and isinstance(val, PackedRows)):
        return f"{train.tokens:,} tokens to train on, {val.tokens:,} held out"
    return (
        f"{train.tokens:,} tokens in {format_quantity(train.count, train.noun)} to train on, "
        f"{val.tokens:,} in {val.count:,} held out"
    )


def _describe_objective(run: Run) -> str:
    rows, name = run.data.train, run.components.get("objective")
    filled = f", rows {rows.tokens / (len(rows) * rows.length):.0%} full" if rows.is_packed else ""
    sources = "".join(f" from {source.name}" for source in run.extra_models.values())
    is_plain = run.loss.objective.data_kind == "text" and not name
    return "" if is_plain else f"{filled}; {name or run.settings['objective']['name']}{sources}"


def warn_of_length(run: Run, has_chosen_epochs: bool) -> None:
    # --train-for has chosen its own size, and said what that rests on.
    has_size = run.source or "model" in run.components or run.settings["train"]["train_for"]
    rows, is_new = run.data.train, not has_size
    for warning in (
        () if run.resumed else length_warnings(run.plan, run.total_steps, len(rows), is_new)
    ):
        say(f"Warning: {warning}")
    # In reinforcement learning, each visit to a prompt has new samples.
    if run.reinforcement or has_chosen_epochs:
        return
    if run.total_steps < FEWEST_STEPS and run.plan.global_batch > len(rows):  # It was said above.
        return
    passes = rows.passes(_total_rows(run))
    names = run.settings["data"]["paths"] if len(passes) > 1 else ["its data"]
    # The tuned family's weight decay follows the repeats.
    is_tuned = depth_of(run.plan.model.name) and run.settings["data"]["shift_rows"]
    for name, count in zip(names, passes, strict=True):
        if count > (MOST_REPEATS + 0.5 if is_tuned else MANY_PASSES):
            say(f"Warning: {memorising(name, count)}")


def _total_rows(run: Run) -> int:
    return run.start.cursor + (run.total_steps - run.start.step) * run.plan.global_batch
