"""What `mindtrain plan` prints."""

import math
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from mindtrain.backends.devices import adapt_to_device, choose_device, describe_device, require_fp8
from mindtrain.backends.memory import free_host_memory, free_memory
from mindtrain.backends.world import World
from mindtrain.config import tuned
from mindtrain.config.schema import Config
from mindtrain.console import format_bytes, format_count, format_quantity, quietly, say
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.kernels.hardware import detect_hardware
from mindtrain.planning import report
from mindtrain.planning.cards import UTILISATION, Card, find_card
from mindtrain.planning.host import host_shortage
from mindtrain.planning.length import MANY_PASSES, length_warnings, memorising, steps_of
from mindtrain.planning.plan import Plan
from mindtrain.planning.speed import Timing, guess_rate
from mindtrain.training.assembly import little_data, sizing
from mindtrain.training.assembly.counting import DataSize, measure_data
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.assembly.largest import largest_that_fits
from mindtrain.training.assembly.plans import (
    check_start,
    fit_to_budget,
    make_plan,
    state_copy,
    with_global_batch,
)
from mindtrain.training.assembly.situation import report_unused
from mindtrain.training.assembly.sizing import Speed


def preview(
    inputs: Inputs,
    devices: int,
    node_size: int | None,
    card_name: str | None,
    largest: str | None = None,
) -> tuple[dict[str, Any], str]:
    """Plans for a named card or for this machine. Returns a record, and text."""
    if devices < 1:
        raise ConfigError(f"world_size must be at least 1, not {devices}.")
    config, card = inputs.config, find_card(card_name) if card_name else None
    device = torch.device("cuda") if card else choose_device(config.backend.device)
    sizing.imply_switches(inputs, device)
    config = inputs.config
    hardware = card.hardware if card else detect_hardware(device)
    world = World(device, size=devices, node_size=node_size or min(devices, 8), hardware=hardware)
    require_fp8(config.backend, hardware, f"the {card.name}" if card else describe_device(device))
    settings = config.backend if card else adapt_to_device(config.backend, device)
    is_remote = any("://" in path for path in (*config.data.paths, *config.data.val_paths))
    if is_remote and config.data.paths:  # assume the costlier, to spare a download
        inputs.kind = inputs.objective.data_kind or "conversations"
    free, reverse = card.memory if card else free_memory(world), {}

    def plan_of(config: Config) -> Plan:
        return make_plan(with_global_batch(config, devices), inputs, settings, world)

    def on_card(card: Card, config: Config) -> Timing:
        with quietly():
            plan = fit_to_budget(config, plan_of(config), free, on_this_host=False)[0]
        return Timing(report.seconds_per_step(plan, card))

    def speed() -> Speed:
        if card is None:
            rate = guess_rate(device, settings.precision) * devices
            return Speed(rate, None, "predicted", counts_start=False)
        rate = UTILISATION[True] * card.flops(settings.precision) * devices
        source = f"predicted for the {card.name}"
        return Speed(rate, partial(on_card, card), source, counts_start=False)

    if not (config.checkpoint.resume and config.train.steps):
        sizing.settle(inputs, world, speed, has_text=bool(config.data.paths) and not is_remote)
        config = inputs.config
    size = measure_data(inputs)
    if size.is_counted and little_data.may_need_it(inputs) and not config.checkpoint.resume:
        little_data.suit_to_data(inputs, devices)
        config = inputs.config
        settings = little_data.without_compiling(settings, config.backend)
    if config.checkpoint.init_from and not config.checkpoint.resume:
        with suppress(CheckpointError):  # a plan needs no tokenizer, and a bare file has none
            config = inputs.completed_config()
        check_start(config, inputs)
    elif not config.checkpoint.resume:
        config = inputs.completed_config()
    plan_of(config).backend.validate()
    if largest:
        if largest == "model" and inputs.users_model:
            raise ConfigError("Only the built-in GPT can be resized. Use --largest row.")
        room = math.inf if card else free_host_memory()
        config, reverse["largest"] = largest_that_fits(largest, config, plan_of, free, room)
    plan = plan_of(config)
    plan, budget = fit_to_budget(config, plan, free, on_this_host=not card)
    rows = len(inputs.data.train) if size.is_counted else math.ceil(size.tokens / plan.length)
    steps = (
        config.train.steps or steps_of(config.train.epochs or 1, rows, plan.global_batch) or None
    )
    warnings = _warnings(config, inputs, plan, steps, rows)
    report_unused(inputs, "plan", size.is_counted, device=device.type, devices=devices, steps=steps)
    if size.why_unknown:
        say(f"--data is not used to count the steps: {size.why_unknown}.")
    lengths = steps, config.train.stop_after, sys.maxsize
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
        *([f"The largest {largest} that fits: {reverse['largest']}"] if largest else []),
        f"model    {report.describe_model(plan)}\n"
        f"batch    {report.chosen_flags(plan)}, at length {plan.length}\n"
        f"steps    {_describe_length(config, plan, steps, rows, size)}\n"
        f"kernels  {report.describe_kernels(plan)}\nbackend  {report.describe_backend(plan)}",
        *(["\n".join(f"Warning: {warning}" for warning in warnings)] if warnings else []),
        report.itemised(plan),
        verdict,
        report.modes_table(plan),
        report.cards_table(on_gpu, steps),
    )
    record = {
        "model": plan.model.name,
        "depth": plan.model.num_blocks,
        "max_seq_len": config.data.max_seq_len,
        "train_steps": steps,
        "tokens_per_step": plan.global_batch * plan.length,
        "warnings": warnings,
        "lr": config.optim.lr,
        "rationale": config.train.rationale,
        "fits": fits,
        "limit_bytes": limit,
        "modes": report.modes(plan),
    }
    return report.as_record(plan) | record | reverse, "\n\n".join(sections)


def _describe_length(
    config: Config, plan: Plan, steps: int | None, rows: int, size: DataSize
) -> str:
    tokens = plan.global_batch * plan.length
    each = f"{plan.samples:,} samples" if plan.samples else f"{tokens:,} tokens"
    if not steps:
        hint = "" if config.data.paths else " With --data or --train-steps, the plan counts them."
        return f"{each} a step, for {config.train.epochs or 1:g} epoch(s) of the data.{hint}"
    is_estimate = size.tokens and not config.train.steps
    text = f"{each} a step, for {'about ' if is_estimate else ''}{format_quantity(steps, 'step')}"
    text += "" if plan.samples else f": {format_count(tokens * steps)} tokens"
    text += f" ({steps * plan.global_batch / rows:.2f} epochs" if rows else ""
    return text + (", by the files' size)" if size.tokens else ")" if rows else "")


def _warnings(
    config: Config, inputs: Inputs, plan: Plan, steps: int | None, rows: int
) -> list[str]:
    is_new = not (config.checkpoint.init_from or inputs.users_model or config.train.train_for)
    warnings = list(length_warnings(plan, steps, rows, is_new))
    passes = steps * plan.global_batch / rows if steps and rows else 0
    is_chosen = tuned.follows_rules(config) or config.has_chosen_epochs
    if passes > MANY_PASSES and plan.global_batch <= rows and not (plan.samples or is_chosen):
        warnings.append(memorising("its data", passes))
    return warnings
