"""Where a config meets the planner."""

import dataclasses
import math

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.contract import Backend
from mindtrain.backends.memory import free_memory, hold_memory_under
from mindtrain.backends.registry import make_backend
from mindtrain.backends.world import World
from mindtrain.console import format_bytes, say
from mindtrain.planning import report
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import fit_budget
from mindtrain.training import batching
from mindtrain.training.config import Config

_CHOSEN = ("grad_checkpointing", "recompute_layers", "recompute_segments")


def plan_of(config: Config, settings: BackendConfig, world: World) -> Plan:
    """`settings` are the backend's as this machine will run them."""
    return Plan(
        model=config.model,
        optim=config.optim,
        settings=settings,
        world=dataclasses.replace(world, hosts=None),
        length=config.data.max_seq_len,
        global_batch=batching.global_batch(config.train),
        micro_batch=batching.micro_batch(config.train),
    )


def choose(config: Config, plan: Plan, budget: int, any_batch_size: bool) -> Plan:
    if any_batch_size:
        plan = plan.with_micro_batch(math.ceil(plan.global_batch / plan.world.size))
    chosen = fit_budget(plan, budget, may_shard=config.backend.name == "auto")
    say(
        f"To fit {format_bytes(budget)}: {report.chosen_flags(chosen)}. "
        f"The predicted peak is {format_bytes(chosen.peak_bytes)}."
    )
    return chosen


def apply_budget(config: Config, backend: Backend, any_batch_size: bool) -> tuple[Config, Backend]:
    """The config and the backend with the budget's choices. Collective."""
    if config.memory.budget is None:
        return config, backend
    world = backend.world
    budget = config.memory.budget_bytes(min(world.gather(free_memory(world))))
    assert budget is not None

    def decide() -> tuple[BackendConfig, int, int, int]:
        plan = choose(config, plan_of(config, backend.config, world), budget, any_batch_size)
        return plan.settings, plan.micro_batch, plan.peak_bytes, plan.runtime_bytes

    settings, rows, peak, runtime = world.on_first_rank(decide)
    hold_memory_under(world.device, budget, peak, runtime)
    # The sharding is not saved: it is chosen again for the devices of a resume.
    config = config.changed("backend", **{name: getattr(settings, name) for name in _CHOSEN})
    return config.changed("train", batch_size=rows), make_backend(settings, world)
