"""The cheapest settings that fit a budget: the least sharding, then the least recomputation."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from mindtrain.backends.config import MESH_SWITCHES, SHARDING_SWITCHES, BackendConfig
from mindtrain.console import format_bytes, say
from mindtrain.errors import ConfigError
from mindtrain.kernels.hardware import Hardware
from mindtrain.optim.eight_bit import AdamW8bitSpec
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
_MOST_FILLER = 0.1
_SHORTEST_SUGGESTION = 128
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


def fit_budget(asked: Plan, budget: int, may_shard: bool) -> Plan:
    """`asked` has the largest micro-batch to consider. The recipe never changes."""
    if asked.fits(budget):
        return asked
    for sharded in _shardings(asked, may_shard):
        if _leanest(sharded).fits(budget):
            lean = _least_recomputation(sharded.with_micro_batch(1), budget)
            if lean.settings.recompute_layers:  # just enough for one row, so not for two
                return lean
            choices = [lean.with_micro_batch(rows) for rows in _micro_batches(asked)]
            return _first_that_fits(choices, budget)
    raise ConfigError(_refusal(asked, budget, may_shard))


def _shardings(asked: Plan, may_shard: bool) -> Iterator[Plan]:
    yield asked
    chosen = any(getattr(asked.settings, s) != getattr(BackendConfig, s) for s in SHARDING_SWITCHES)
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


def _leanest(plan: Plan) -> Plan:
    return plan.with_micro_batch(1).with_mode("block")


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


def _refusal(asked: Plan, budget: int, may_shard: bool) -> str:
    leanest = [_leanest(plan) for plan in _shardings(asked, may_shard)]
    # Tracing them all would be slow. The last has the largest mesh, and so the least activations.
    lightest = min(leanest, key=lambda plan: plan.floor_bytes)
    best = min(lightest, leanest[-1], key=lambda plan: plan.peak_bytes)
    cures = [
        f"--memory-budget {math.ceil(best.peak_bytes / 2**30 * 10) / 10}GiB, if the device has it"
    ]
    for flags, plan in _alternatives(best, asked.backend.config, budget):
        host = f", and {format_bytes(node_bytes(plan))} of host memory" if node_bytes(plan) else ""
        cures.append(f"{flags} ({format_bytes(plan.peak_bytes)}{host})")
    return (
        f"Nothing fits {format_bytes(budget)}: a row at a time with every block recomputed needs "
        f"{format_bytes(best.peak_bytes)}. These would fit:\n  " + "\n  ".join(cures)
    )


def _alternatives(lean: Plan, asked: BackendConfig, budget: int) -> Iterator[tuple[str, Plan]]:
    """Yields changes that only the user may make: of each kind, the mildest that fits."""
    replace, plain = dataclasses.replace, {s: getattr(BackendConfig, s) for s in SHARDING_SWITCHES}
    unsharded = lean.with_settings(name="auto", **plain)
    given = [f"--{s.replace('_', '-')}" for s in plain if getattr(asked, s) != plain[s]]
    instead = f", in place of {' and '.join(given)}" if given else ""
    eight_bit = AdamW8bitSpec(replace(lean.optimizer.config, name="adamw8bit"))
    smaller = {"--optimizer adamw8bit": replace(lean, optimizer=eight_bit)}
    if lean.world.device.type == "cuda" and asked.precision == "fp32":
        both = {
            f"--amp {flags}": plan.with_settings(precision="bf16")
            for flags, plan in smaller.items()
        }
        smaller = {"--amp": lean.with_settings(precision="bf16")} | smaller | both
    lengths = [lean.length >> n for n in (1, 2, 3) if lean.length >> n >= _SHORTEST_SUGGESTION]
    sides = lean.task.sequences_per_example
    counts = [count for count in (2, 4, 8, 16, 64) if count > lean.world.size]

    def on(devices: int) -> Plan:
        world = replace(lean.world, size=devices, node_size=devices)
        return replace(unsharded.with_settings(name="fsdp"), world=world)

    kinds: list[dict[str, Plan]] = [
        smaller,
        {
            f"--backend auto --offload {what}{instead}": unsharded.with_settings(offload=what)
            for what in ("optimizer", "all")
        },
        {f"--max-seq-len {length // sides}": replace(lean, length=length) for length in lengths},
        {f"--backend fsdp on {count} devices{instead}": on(count) for count in counts},
    ]
    for kind in kinds:
        enough = ((f, plan) for f, plan in kind.items() if plan.is_possible and plan.fits(budget))
        if found := next(enough, None):
            yield found
