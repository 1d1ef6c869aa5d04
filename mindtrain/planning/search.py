"""The cheapest settings that fit a budget: the least sharding and offload, then recomputation."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from mindtrain.backends.config import MESH_SWITCHES, SHARDING_SWITCHES, BackendConfig
from mindtrain.console import format_bytes, say
from mindtrain.kernels.hardware import Hardware
from mindtrain.planning.config import MemoryConfig
from mindtrain.planning.host import node_bytes
from mindtrain.planning.plan import Plan

# These are in order of extra compute. The other modes save less for about the same cost.
_MODES = ("none", "selective", "ffn", "block")
_SHARDINGS = (
    {"name": "deepspeed", "zero_stage": 1},
    {"name": "deepspeed", "zero_stage": 2},
    {"name": "fsdp"},
)
_SHARDINGS_OF_WHOLE_MATRICES = ({"name": "fairscale"},)
_OFFLOADS = ("none", "optimizer", "all")
_MOST_FILLER = 0.1
_DETERMINISTIC_SHARE = 0.9  # of a card, which leaves room for a desktop


def usable_budget(
    config: MemoryConfig, deterministic: bool, free: int, hardware: Hardware
) -> int | None:
    budget = config.budget_bytes(free)
    if budget is None or not hardware.is_cuda:  # a CPU's memory is no hard limit
        return budget
    if config.is_auto and deterministic:
        # Free memory varies from start to start, and another micro-batch rounds differently.
        budget = int(_DETERMINISTIC_SHARE * hardware.memory)
    if budget > free:
        say(f"The device has {format_bytes(free)} to give, less than the budget: using that.")
        if deterministic:
            say("Warning: a resume is bit for bit only if it comes to the same settings as below.")
    return min(budget, free)


def fit_budget(
    asked: Plan, budget: int, may_shard: bool, free_host: float = math.inf
) -> Plan | None:
    """`asked` has the largest micro-batch to consider. The recipe never changes."""
    if asked.fits(budget):
        return asked
    if (most := asked.sampled_at_a_time) < 2:
        return _fit_training(asked, budget, may_shard, free_host)
    # The two phases hold their memory in turn, so sampling takes all that training leaves it.
    if not (plan := _fit_training(replace(asked, rollout_batch=1), budget, may_shard, free_host)):
        return None
    choices = [replace(plan, rollout_batch=size) for size in range(most, 0, -1)]
    return _first_that_fits(choices, budget)


def _fit_training(asked: Plan, budget: int, may_shard: bool, free_host: float) -> Plan | None:
    if asked.fits(budget):
        return asked
    if (way := cheapest_way(asked, budget, may_shard, free_host)) is None:
        return None
    lean = _least_recomputation(way.with_micro_batch(1), budget)
    if lean.settings.recompute_layers:  # just enough for one row, so not for two
        return lean
    choices = [lean.with_micro_batch(rows) for rows in _micro_batches(asked)]
    return _first_that_fits(choices, budget)


def cheapest_way(asked: Plan, budget: int, may_shard: bool, free_host: float) -> Plan | None:
    """The first of `ways` that fits a row at a time, with every block recomputed."""
    fitting = (way for way in ways(asked, may_shard, free_host) if leanest(way).fits(budget))
    return next(fitting, None)


def ways(asked: Plan, may_shard: bool, free_host: float) -> Iterator[Plan]:
    """The settings that leave the result alone, from the fastest to the leanest."""
    yield from _shardings(asked, may_shard)
    if asked.world.size > 1 and may_shard and not _has_chosen_sharding(asked):
        asked = sharded if (sharded := asked.with_settings(name="fsdp")).is_possible else asked
    if not asked.settings.cuda_graphs:
        for changes in _savings(asked):
            way = asked.with_settings(**changes)
            if way.is_possible and node_bytes(leanest(way)) <= free_host:
                yield way


def _savings(asked: Plan) -> Iterator[dict[str, Any]]:
    """None of them turns off what was asked for."""
    settings, parked = asked.backend.config, {"offload_activations": True}
    yield parked
    # A user's model may turn out not to run a block at a time.
    if not (settings.is_unsharded and asked.model.has_chained_blocks):
        return
    is_cuda = asked.world.hardware.is_cuda
    offloads = _OFFLOADS[_OFFLOADS.index(settings.offload) + 1 :] if is_cuda else ()
    changes: list[dict[str, Any]] = [{"offload": what} for what in offloads]
    # Without clipping it would meet a gradient that is not finite in another way.
    if asked.optimizer.config.grad_clip:
        changes += [change | {"step_in_backward": True} for change in ({}, *changes)]
    for change in changes:
        change |= {"name": settings.name}
        yield from (change, change | parked)


def _has_chosen_sharding(asked: Plan) -> bool:
    switches = (*SHARDING_SWITCHES, "step_in_backward")
    return any(getattr(asked.settings, s) != getattr(BackendConfig, s) for s in switches)


def _shardings(asked: Plan, may_shard: bool) -> Iterator[Plan]:
    yield asked
    chosen = _has_chosen_sharding(asked)
    if may_shard and asked.world.size > 1 and not chosen:
        whole = asked.optimizer.needs_whole_matrices
        choices = _SHARDINGS_OF_WHOLE_MATRICES if whole else _SHARDINGS
        yield from (plan for s in choices if (plan := asked.with_settings(**s)).is_possible)
    sharded = asked.with_settings(name="fsdp") if may_shard and not chosen else asked
    if sharded.backend.config.name == "fsdp" and not asked.settings.mesh:
        yield from _meshes(sharded)


def _meshes(plan: Plan) -> list[Plan]:
    """The smallest first. Tensor and expert ranks talk most, so they stay within a node."""
    size, node_size = plan.world.size, plan.world.node_size
    in_node = [count for count in range(1, node_size + 1) if node_size % count == 0]
    anywhere = [count for count in range(1, size + 1) if size % count == 0]
    shapes = sorted(itertools.product(anywhere, in_node, in_node), key=_ranks_then_tensor)
    plans = (plan.with_settings(**dict(zip(MESH_SWITCHES, s, strict=True))) for s in shapes[1:])
    return [plan for plan in plans if plan.is_possible]


def _ranks_then_tensor(shape: tuple[int, int, int]) -> tuple[int, int]:
    return math.prod(shape), shape[1]


def leanest(plan: Plan) -> Plan:
    return replace(plan, micro_batch=1, rollout_batch=1).with_mode("block")


def _least_recomputation(plan: Plan, budget: int) -> Plan:
    """It never recomputes less than what was asked for."""
    if plan.fits(budget):
        return plan
    asked, layers = plan.settings.grad_checkpointing, plan.model.num_blocks
    stronger = _MODES[max(1, _MODES.index(asked) if asked in _MODES else len(_MODES) - 1) :]
    offered = (mode for mode in stronger if mode in plan.model.recomputation_modes)
    mode = next(mode for mode in offered if plan.with_mode(mode).fits(budget))
    return _first_that_fits([plan.with_mode(mode, k) for k in (*range(1, layers), None)], budget)


def _micro_batches(asked: Plan) -> list[int]:
    """Largest first, and only those that divide a rank's rows about evenly."""
    rows = asked.rows_per_rank
    sizes = range(asked.micro_batch, 0, -1)
    return [
        size
        for size in sizes
        if size == asked.micro_batch
        or (
            -rows % size <= _MOST_FILLER * rows and math.ceil(rows / math.ceil(rows / size)) == size
        )
    ]


def _first_that_fits(plans: Sequence[Plan], budget: int) -> Plan:
    """The plans must be in order of falling memory, and the last must fit."""
    return plans[bisect.bisect_left(plans, True, hi=len(plans) - 1, key=lambda p: p.fits(budget))]
