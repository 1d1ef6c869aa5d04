"""Whether a node's own memory holds what its cards offload to it."""

from mindtrain.console import format_bytes
from mindtrain.planning.plan import Plan


def node_bytes(plan: Plan) -> int:
    """On a CPU it is part of the device's peak instead."""
    return round(plan.footprint.host * plan.world.node_size) if plan.world.hardware.is_cuda else 0


def host_shortage(plan: Plan, free: int) -> str:
    """Says what is missing, if anything. Linux would kill such a run without a word."""
    if node_bytes(plan) <= free:
        return ""
    cures = "Free some, ask the scheduler or the container for more, or use more nodes"
    if plan.settings.offload != "none":
        cures += "; or leave out --offload"
    return (
        f"The host's memory will not do: {plan.world.node_size} rank(s) need "
        f"{format_bytes(node_bytes(plan))} of it, and {format_bytes(free)} is free. {cures}."
    )
