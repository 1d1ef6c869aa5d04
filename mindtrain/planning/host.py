"""Whether a node's own memory holds what its cards offload to it, or a CPU's training state."""

import psutil

from mindtrain.console import format_bytes
from mindtrain.errors import ConfigError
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
        cures += "; or leave out --offload, or add --param-dtype bf16 --optimizer adamw8bit"
    return (
        f"The host's memory will not do: {plan.world.node_size} rank(s) need "
        f"{format_bytes(node_bytes(plan))} of it, and {format_bytes(free)} is free. {cures}."
    )


def refuse_if_beyond_the_machine(plan: Plan) -> None:
    """Only what cannot fit even with all memory and swap is refused without a budget."""
    if plan.world.device.type != "cpu":
        return
    held = plan.footprint
    needed = round((held.weights + held.optimizer) * plan.world.node_size)
    if needed > (total := psutil.virtual_memory().total + psutil.swap_memory().total):
        raise ConfigError(
            f"The weights and optimizer state alone take {format_bytes(needed)}, and this machine "
            f"has {format_bytes(total)}. Choose a smaller --model. `mindtrain plan --card H100 "
            "--world-size 8` with the same flags shows what it takes on GPUs."
        )
