"""Whether a run saves from a copy of its state. It is decided last, so it changes no setting."""

from mindtrain.checkpoint.config import CheckpointConfig
from mindtrain.console import format_bytes
from mindtrain.planning.plan import Plan, StateCopy

_USABLE_HOST_SHARE = 0.75  # beside a card. The rest is for the process, the data and the writes.
_MALLOC_GROWTH = 1 / 3  # of the tensors: freed memory that the C allocator may keep


def plan_state_copy(
    plan: Plan,
    config: CheckpointConfig,
    steps: range,
    has_listeners: bool,
    free_host: int,
    budget: int | None,
) -> StateCopy:
    """`steps` leaves out the last, whose save needs no copy. `free_host` is one rank's share."""
    by_steps = config.every > 0 and steps.start + -steps.start % config.every in steps
    if config.background is False or not (by_steps or (config.interval_seconds and steps)):
        return StateCopy()
    if has_listeners:
        return StateCopy(0, by_steps, "a callback has an on_save")
    is_short_of_host = plan.backend.config.is_blockwise and plan.settings.offload != "none"
    if plan.is_lean and not plan.world.hardware.is_cuda:
        is_short_of_host = True
    if is_short_of_host and not (config.background or plan.model.frozen_base):
        return StateCopy(0, by_steps, "this run saves memory (or add --checkpoint.background)")
    size = state_share_bytes(plan)
    if plan.world.hardware.is_cuda:
        needed, budget = (plan.footprint.host + size) / _USABLE_HOST_SHARE, None
    elif plan.is_traceable:
        needed = plan.peak_bytes + _MALLOC_GROWTH * plan.tensor_bytes + size
    else:  # its activations are taken to be as large as all the rest
        needed = 2 * plan.floor_bytes + size
    if budget is not None and needed > budget:
        return StateCopy(0, by_steps, no_room(size, "the memory budget"))
    if needed > free_host and not config.background:
        return StateCopy(0, by_steps, no_room(size))
    return StateCopy(size, by_steps)


def no_room(size: int, place: str = "the host's free memory") -> str:
    return f"{place} has no room for a copy of the state ({format_bytes(size)} for each rank)"


def state_share_bytes(plan: Plan) -> int:
    """The ranks divide it about evenly on every backend. A frozen base needs no copy."""
    spec, optimizer, backend = plan.model, plan.optimizer, plan.backend
    weights = spec.count_bytes(trained_only=bool(spec.frozen_base))
    if plan.footprint.saves_in_fp32:
        weights = 4 * spec.count_parameters(trained_only=bool(spec.frozen_base))
    is_whole = not plan.footprint.cuts_tensors or plan.world.size == 1
    if optimizer.has_8bit_state and not (optimizer.rounds and is_whole):
        state = 8 * spec.count_parameters(trained_only=True)
    else:
        state = optimizer.state_bytes(spec, backend.kernels)[0]
    return (weights + state) // plan.world.size
