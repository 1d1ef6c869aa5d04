"""What `fit` would do, without data, devices or a model."""

from typing import Any

import torch

from mindtrain.backends.devices import adapt_to_device, choose_device, describe_device, require_fp8
from mindtrain.backends.memory import free_memory
from mindtrain.backends.world import World
from mindtrain.config import resume as recipe
from mindtrain.config.schema import Config
from mindtrain.console import format_bytes
from mindtrain.kernels.hardware import detect_hardware
from mindtrain.planning import report
from mindtrain.planning.cards import find_card
from mindtrain.training import batching, memory
from mindtrain.training.ingredients import Ingredients
from mindtrain.training.summary import describe_backend, describe_kernels, describe_model


def preview(
    config: Config, devices: int, node_size: int | None, card_name: str | None
) -> tuple[dict[str, Any], str]:
    """For a named card, else for this machine: the plan as a record, and as text."""
    card = find_card(card_name) if card_name else None
    device = torch.device("cuda") if card else choose_device(config.backend.device)
    hardware = card.hardware if card else detect_hardware(device)
    world = World(device, size=devices, node_size=node_size or min(devices, 8), hardware=hardware)
    require_fp8(config.backend, hardware, f"the {card.name}" if card else describe_device(device))
    settings = config.backend if card else adapt_to_device(config.backend, device)
    given = Ingredients(config, needs_data=False)
    if config.checkpoint.init_from and not config.checkpoint.resume:
        recipe.check_initialisation(config, given.source)
    elif not config.checkpoint.resume:
        config = given.fitted_config()
    plan = memory.plan_of(batching.settle_global_batch(config, devices), settings, world, given)
    plan.backend.native_options(plan.blueprint)  # may refuse
    free = card.memory if card else free_memory(world)
    budget = memory.usable_budget(config, free, hardware)
    if budget is not None:
        plan = memory.choose(config, plan, budget)
    native, limit = describe_backend(plan.backend, plan.blueprint), budget or free
    fits = plan.peak_bytes <= limit
    place = card.name if card else f"this machine's {device.type}"
    verdict = f"It {'fits' if fits else 'does NOT fit'} {format_bytes(limit)} on {place}."
    if not fits:
        verdict += " --memory-budget auto looks for settings that do, or lists what to change."
    elif device.type != "cuda":
        verdict += " To plan for a GPU, add --card 3090."

    asked = {"precision": config.backend.precision, "compile": config.backend.compile}
    on_gpu = plan if device.type == "cuda" else plan.with_settings(**asked)
    sections = (
        f"model    {describe_model(config.model)}\n"
        f"batch    {report.chosen_flags(plan)}, at length {plan.length}\n"
        f"kernels  {describe_kernels(plan.backend, plan.blueprint)}\nbackend  {native}",
        report.itemised(plan),
        verdict,
        report.modes_table(plan),
        report.cards_table(on_gpu, config.train.steps),
    )
    record = report.as_record(plan) | {
        "fits": fits,
        "limit_bytes": limit,
        "modes": report.modes(plan),
    }
    return record, "\n\n".join(sections)
