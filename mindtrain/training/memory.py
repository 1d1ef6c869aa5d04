"""Where a config meets the planner."""

import dataclasses
import math

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.contract import Backend
from mindtrain.backends.memory import free_memory, hold_memory_under, reuse_freed_memory
from mindtrain.backends.registry import make_backend
from mindtrain.backends.world import World
from mindtrain.console import format_bytes, say
from mindtrain.planning import report
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import fit_budget
from mindtrain.planning.trace import Task
from mindtrain.training import batching
from mindtrain.training.config import Config
from mindtrain.training.ingredients import Ingredients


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


def usable_budget(config: Config, free: int, capped: bool) -> int | None:
    """`capped`: the device's memory is a hard limit, as a GPU's is."""
    budget = config.memory.budget_bytes(free)
    if budget is not None and capped and budget > free:
        say(f"The device has {format_bytes(free)} to give, less than the budget: using that.")
        return free
    return budget


def choose(asked: Config, plan: Plan, budget: int) -> Plan:
    if leaves_batch_size_open(asked):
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
    budget = usable_budget(
        asked, min(world.gather(free_memory(world))), world.device.type == "cuda"
    )
    assert budget is not None

    def decide() -> tuple[BackendConfig, int, int, int]:
        chosen = choose(asked, plan, budget)
        return chosen.settings, chosen.micro_batch, chosen.peak_bytes, chosen.runtime_bytes

    settings, rows, peak, runtime = world.on_first_rank(decide)
    hold_memory_under(world.device, budget, peak, runtime)
    return dataclasses.replace(plan, settings=settings, micro_batch=rows), make_backend(
        settings, world
    )
