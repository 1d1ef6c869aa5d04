"""Where a config meets the planner."""

import dataclasses
import math

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.contract import Backend
from mindtrain.backends.memory import free_memory, hold_memory_under, reuse_freed_memory
from mindtrain.backends.registry import make_backend
from mindtrain.backends.world import World
from mindtrain.config.schema import Config
from mindtrain.console import format_bytes, say
from mindtrain.kernels.hardware import Hardware
from mindtrain.planning import report
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import fit_budget
from mindtrain.planning.trace import Task
from mindtrain.training import batching
from mindtrain.training.ingredients import Ingredients

_DETERMINISTIC_SHARE = 0.9  # of a card, which leaves room for a desktop


def plan_of(config: Config, settings: BackendConfig, world: World, given: Ingredients) -> Plan:
    """`settings` are the backend's as this machine will run them."""
    return Plan(
        model=config.model,
        optim=config.optim,
        settings=settings,
        world=dataclasses.replace(world, hosts=None),
        length=config.row_length,
        global_batch=batching.global_batch(config.train),
        micro_batch=batching.micro_batch(config.train),
        task=Task(
            config.objective,
            is_packed=given.kind != "text",
            teacher=given.teacher.model_config if given.teacher else None,
        ),
    )


def usable_budget(config: Config, free: int, hardware: Hardware) -> int | None:
    budget = config.memory.budget_bytes(free)
    if budget is None or not hardware.is_cuda:  # a CPU's memory is no hard limit
        return budget
    if config.memory.is_auto and config.backend.deterministic:
        # Free memory varies from start to start, and another micro-batch rounds differently.
        budget = int(_DETERMINISTIC_SHARE * hardware.memory)
    if budget > free:
        say(f"The device has {format_bytes(free)} to give, less than the budget: using that.")
        if config.backend.deterministic:
            say("Warning: a resume is bit for bit only if it comes to the same settings as below.")
    return min(budget, free)


def choose(asked: Config, plan: Plan, budget: int) -> Plan:
    raises = asked.memory.is_auto and asked.memory.raise_batch_size and plan.world.hardware.is_cuda
    if raises or leaves_batch_size_open(asked):
        plan = plan.with_micro_batch(math.ceil(plan.global_batch / plan.world.size))
    chosen = fit_budget(plan, budget, may_shard=asked.backend.name == "auto")
    say(
        f"To fit {format_bytes(budget)}: {report.chosen_flags(chosen)}. "
        f"The predicted peak is {format_bytes(chosen.peak_bytes)}."
    )
    return chosen


def leaves_batch_size_open(asked: Config) -> bool:
    return asked.memory.budget is not None and not (
        asked.train.batch_size or asked.train.grad_accum
    )


def apply_budget(asked: Config, plan: Plan, backend: Backend) -> tuple[Plan, Backend]:
    """Collective. The choices are not saved with the run: a resume makes them for its devices."""
    reuse_freed_memory(backend.world.device)
    if asked.memory.budget is None:
        return plan, backend
    world = backend.world
    budget = usable_budget(asked, min(world.gather(free_memory(world))), world.hardware)
    assert budget is not None

    def decide() -> tuple[BackendConfig, int, int, int]:
        chosen = choose(asked, plan, budget)
        return chosen.settings, chosen.micro_batch, chosen.peak_bytes, chosen.runtime_bytes

    settings, rows, peak, runtime = world.on_first_rank(decide)
    hold_memory_under(world.device, budget, peak, runtime)
    return dataclasses.replace(plan, settings=settings, micro_batch=rows), make_backend(
        settings, world
    )
