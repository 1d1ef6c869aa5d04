"""From the inputs to a plan: the batch, the budget, and what `mindtrain plan` prints."""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import adapt_to_device, choose_device, describe_device, require_fp8
from mindtrain.backends.memory import free_host_memory, free_memory
from mindtrain.backends.world import World
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.config.resume import check_initialisation
from mindtrain.config.schema import Config
from mindtrain.console import format_bytes, say
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.kernels.hardware import detect_hardware
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.model.spec import ModelSpec
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.custom import CustomOptimizer
from mindtrain.planning import report
from mindtrain.planning.cards import find_card
from mindtrain.planning.host import host_shortage
from mindtrain.planning.plan import Plan, StateCopy
from mindtrain.planning.saving import plan_state_copy
from mindtrain.planning.search import fit_budget, usable_budget
from mindtrain.planning.trace import Task
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.callbacks.base import CallbackList
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import with_lora
from mindtrain.transforms.storage import with_storage

_DEFAULT_BATCH_SIZE = 8


def with_global_batch(config: Config, devices: int, resumed: Manifest | None = None) -> Config:
    """Fixes the global batch. A resumed run keeps its own, unless --global-batch is given."""
    train = config.train
    asked = train.batch_size or _DEFAULT_BATCH_SIZE
    groups = max(1, devices // config.backend.row_ranks)  # each has rows of its own
    implied = asked * (train.grad_accum or 1) * groups
    saved = resumed.settings["train"]["global_batch"] if resumed else None
    rows = train.global_batch or saved or implied
    batch_size = min(asked, math.ceil(rows / groups))
    has_other_devices = resumed is not None and resumed.devices != devices and rows == saved
    overrides_accumulation = train.grad_accum and rows != implied
    if (
        has_other_devices
        or overrides_accumulation
        or batch_size != (train.batch_size or batch_size)
    ):
        say(
            f"Keeping the global batch of {rows} rows: batch size {batch_size}, accumulation "
            f"{math.ceil(rows / (batch_size * groups))}, on {devices} device(s). "
            "--global-batch changes it."
        )
    return config.changed("train", batch_size=batch_size, grad_accum=None, global_batch=rows)


def check_start(config: Config, inputs: Inputs) -> None:
    if inputs.source or not inputs.users_model:  # a user's `build` may load trained weights
        check_initialisation(config, inputs.source, inputs.objective)


def make_plan(config: Config, inputs: Inputs, settings: BackendConfig, world: World) -> Plan:
    """`settings` are the backend's as this machine will run them."""
    assert config.train.global_batch and config.train.batch_size, "with_global_batch comes first"
    lora, optim = config.model.lora, config.optim
    _check_quantization(lora, inputs)
    spec = with_lora(_model_spec(config, inputs), lora)
    spec = with_storage(spec, optim.param_dtype, lora.quantize_base if lora.is_enabled else "none")
    sequences = 2 if inputs.kind == "pairs" else 1  # a row holds both sides of its pairs
    extras = tuple(
        (name, with_storage(source.spec, optim.param_dtype, lora.quantize_base))
        for name, source in inputs.extra_models.items()
    )
    if lora.is_enabled:  # Adapters stay in fp32.
        optim = replace(optim, param_dtype="fp32")
    factory = inputs.users_optimizer
    return Plan(
        model=spec,
        optimizer=CustomOptimizer(optim, factory, spec) if factory else optimizer_spec(optim),
        settings=settings,
        world=replace(world, hosts=None),
        length=config.data.max_seq_len * sequences,
        global_batch=config.train.global_batch,
        micro_batch=config.train.batch_size,
        task=Task(inputs.make_objective, inputs.kind != "text", sequences, extras),
    )


def _check_quantization(lora: LoraConfig, inputs: Inputs) -> None:
    if lora.quantize_base != "none" and not (lora.is_enabled or inputs.extra_models):
        raise ConfigError(
            "--quantize-base is for frozen weights, and this run has none (DPO scores its "
            "reference once, and keeps no copy). Add --lora-rank 16, or use --param-dtype bf16."
        )


def _model_spec(config: Config, inputs: Inputs) -> ModelSpec:
    gpt, spec = config.model.gpt, inputs.users_model
    if spec is None:
        return gpt_spec(gpt)
    if not inputs.source and gpt != from_preset(gpt.preset, vocab_size=gpt.vocab_size):
        say("Warning: of the model settings, only vocab_size and LoRA's apply to your own model.")
    if inputs.kind == "pairs" and not spec.packing:
        raise ConfigError(
            "Both sides of a preference pair share a row. If your model keeps sequences apart by "
            "`position_ids`, as those of transformers do, give its ModelSpec packing=True."
        )
    if inputs.kind == "conversations" and config.data.packing and not spec.packing:
        say("Each conversation gets a row of its own, because the ModelSpec has packing=False.")
    return spec.configured(gpt.vocab_size)


def fit_to_budget(
    asked: Config, plan: Plan, free: int, on_this_host: bool = True
) -> tuple[Plan, int | None]:
    """Returns the plan that fits `asked`'s memory budget, if it has one, and that budget."""
    memory, hardware = asked.memory, plan.world.hardware
    budget = usable_budget(memory, asked.backend.deterministic, free, hardware)
    if budget is None:
        return plan, None
    if leaves_batch_size_open(asked) or (
        memory.is_auto and memory.raise_batch_size and hardware.is_cuda
    ):
        plan = plan.with_micro_batch(plan.rows_per_rank)
    plan = fit_budget(plan, budget, may_shard=asked.backend.name == "auto")
    if on_this_host and (shortage := host_shortage(plan, free_host_memory())):
        raise ConfigError(shortage)
    say(
        f"To fit {format_bytes(budget)}: {report.chosen_flags(plan)}. "
        f"The predicted peak is {format_bytes(plan.peak_bytes)}."
    )
    return plan, budget


def leaves_batch_size_open(asked: Config) -> bool:
    return bool(asked.memory.budget) and not (asked.train.batch_size or asked.train.grad_accum)


def state_copy(inputs: Inputs, plan: Plan, steps: range, free_host: int) -> StateCopy:
    config = inputs.config
    has_listeners = bool(CallbackList(inputs.callbacks).listening_to("on_save"))
    budget = config.memory.budget_bytes(free_host)
    return plan_state_copy(plan, config.checkpoint, steps, has_listeners, free_host, budget)


def preview(
    inputs: Inputs, devices: int, node_size: int | None, card_name: str | None
) -> tuple[dict[str, Any], str]:
    """Plans for a named card or for this machine, with no data. Returns a record, and text."""
    if devices < 1:
        raise ConfigError(f"world_size must be at least 1, not {devices}.")
    config, card = inputs.config, find_card(card_name) if card_name else None
    device = torch.device("cuda") if card else choose_device(config.backend.device)
    hardware = card.hardware if card else detect_hardware(device)
    world = World(device, size=devices, node_size=node_size or min(devices, 8), hardware=hardware)
    require_fp8(config.backend, hardware, f"the {card.name}" if card else describe_device(device))
    settings = config.backend if card else adapt_to_device(config.backend, device)
    if any("://" in path for path in config.data.paths):  # assume the costlier, to spare a download
        inputs.kind = inputs.objective.data_kind or "conversations"
    if config.checkpoint.init_from and not config.checkpoint.resume:
        with suppress(CheckpointError):  # a plan needs no tokenizer, and a bare file has none
            config = inputs.completed_config()
        check_start(config, inputs)
    elif not config.checkpoint.resume:
        config = inputs.completed_config()
    plan = make_plan(with_global_batch(config, devices), inputs, settings, world)
    plan.backend.validate()
    free = card.memory if card else free_memory(world)
    plan, budget = fit_to_budget(config, plan, free, on_this_host=not card)
    lengths = config.train.steps, config.train.stop_after, sys.maxsize
    # A named card is in another machine, whose host is taken to have room.
    free_host = sys.maxsize if card else free_host_memory() // world.node_size
    copy = state_copy(inputs, plan, range(1, min(filter(None, lengths))), free_host)
    plan = replace(plan, state_copy=copy)
    limit = budget or free
    fits = plan.peak_bytes <= limit
    place = card.name if card else f"this machine's {device.type}"
    verdict = f"It {'fits' if fits else 'does NOT fit'} {format_bytes(limit)} on {place}."
    if not fits:
        verdict += " --memory-budget auto looks for settings that do, or lists what to change."
    elif device.type != "cuda":
        verdict += " To plan for a GPU, add --card 3090."
    if shortage := host_shortage(plan, free_host_memory()):
        fits = fits and bool(card)  # a named card may be in another machine
        verdict += f"\n{'If the card is in this machine: ' if card else ''}{shortage}"

    asked = {"precision": config.backend.precision, "compile": config.backend.compile}
    on_gpu = plan if device.type == "cuda" else plan.with_settings(**asked)
    sections = (
        f"model    {report.describe_model(plan)}\n"
        f"batch    {report.chosen_flags(plan)}, at length {plan.length}\n"
        f"kernels  {report.describe_kernels(plan)}\nbackend  {report.describe_backend(plan)}",
        report.itemised(plan),
        verdict,
        report.modes_table(plan),
        report.cards_table(on_gpu, config.train.steps),
    )
    record = {"fits": fits, "limit_bytes": limit, "modes": report.modes(plan)}
    return report.as_record(plan) | record, "\n\n".join(sections)
