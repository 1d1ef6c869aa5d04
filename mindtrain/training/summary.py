"""What a run is about to do."""

from pathlib import Path

from mindtrain.backends.contract import Backend, Blueprint
from mindtrain.backends.devices import describe_device
from mindtrain.backends.footprint import Sizes
from mindtrain.console import say
from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import count_parameters
from mindtrain.optim.schedule import warmup_steps
from mindtrain.training.batching import global_batch
from mindtrain.training.run import Run

_MANY_PASSES = 4.5


def summary(run: Run, folder: Path | None = None) -> str:
    config, real, world = run.config, run.backend.config, run.backend.world
    model, optim, rows = config.model, config.optim, global_batch(config.train)
    length = config.row_length
    micro, accumulation = run.blueprint.micro_batch, run.blueprint.accumulation
    slots = micro * accumulation * world.size
    filler = f" - {slots - rows} filler row(s)" if slots > rows else ""
    epochs = _rows_in_all(run) / len(run.data.train)
    warmup = warmup_steps(optim, run.total_steps)
    switches = [real.precision, *["TF32"] * real.tf32, *["compiled"] * real.compile]
    switches += ["deterministic"] if real.deterministic else []
    first = f" on the first {real.recompute_layers} block(s)" if real.recompute_layers else ""
    lines = {
        "model": describe_model(model),
        "data": f"{run.data.train.tokens:,} tokens to train on, {run.data.val.tokens:,} held out"
        + _describe_objective(run),
        "batch": f"batch {micro} × length {length} × accumulation {accumulation} × devices "
        f"{world.size}{filler} = {rows * length:,} tokens a step",
        "schedule": f"{run.total_steps:,} steps ({epochs:.2f} epochs), {optim.name} at "
        f"{optim.lr:g}, {optim.schedule} after {warmup} warm-up steps"
        + (", so it never reaches that rate" if warmup > run.total_steps else ""),
        "device": f"{describe_device(world.device)}, {', '.join(switches)}, "
        f"checkpointing {real.grad_checkpointing}{first}",
        "kernels": describe_kernels(run.backend, run.blueprint),
        "backend": describe_backend(run.backend, run.blueprint),
    }
    if folder:
        lines["folder"] = str(folder)
    if run.resumed:
        lines["resuming"] = f"after step {run.start.step}, from {run.resumed.folder}"
    elif config.checkpoint.init_from:
        lines["weights"] = f"from {config.checkpoint.init_from}"
    return "\n".join(f"{label:<9}{text}" for label, text in lines.items())


def _describe_objective(run: Run) -> str:
    objective, rows = run.config.objective, run.data.train
    filled = f", rows {rows.tokens / (len(rows) * rows.length):.0%} full" * rows.is_packed
    teacher = f" from {objective.teacher}" if objective.teacher else ""
    return f"{filled}; {objective.name}{teacher}" * (objective.name != "pretrain")


def warn_of_repeats(run: Run) -> None:
    passes = run.data.train.passes(_rows_in_all(run))
    names = run.config.saved_settings()["data"]["paths"] if len(passes) > 1 else ["its data"]
    for name, count in zip(names, passes, strict=True):
        if count > _MANY_PASSES:
            say(
                f"Warning: this run repeats {name} {count:,.0f} times, and the model will memorise "
                "it. Add data, or shorten the run."
            )


def _rows_in_all(run: Run) -> int:
    return run.start.cursor + (run.total_steps - run.start.step) * global_batch(run.config.train)


def describe_model(model: ModelConfig) -> str:
    experts = f", {model.experts_per_token} of {model.num_experts} experts" if model.use_moe else ""
    return (
        f"{model.preset}: {count_parameters(model):,} parameters, {model.num_layers} layers of "
        f"width {model.hidden_size}{experts}, vocabulary {model.vocab_size:,}"
        + f"; LoRA trains {Sizes.of(model).trained:,}"
        * (model.lora_rank > 0)
    )


def describe_kernels(backend: Backend, blueprint: Blueprint) -> str:
    return ", ".join(f"{op}: {name}" for op, name in backend.kernels(blueprint).names().items())


def describe_backend(backend: Backend, blueprint: Blueprint) -> str:
    options = backend.native_options(blueprint).items()
    lines = (f"{'':<9}{switch}: {text}" for switch, text in options if isinstance(text, str))
    return "\n".join((backend.config.name, *lines))
