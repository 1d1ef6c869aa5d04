"""Parameter groups and optimizers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.optim import eight_bit
from mindtrain.optim.config import OptimConfig

Groups = list[dict[str, Any]]


def parameter_groups(config: OptimConfig, named: Iterable[tuple[str, nn.Parameter]]) -> Groups:
    decayed: list[nn.Parameter] = []
    undecayed: list[nn.Parameter] = []
    for name, parameter in named:
        # By name, because a sharded parameter may have lost its shape.
        (undecayed if name.endswith(("bias", "norm.weight")) else decayed).append(parameter)
    return [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
    ]


def make_optimizer(
    config: OptimConfig, groups: Groups, compiled: bool = False
) -> torch.optim.Optimizer:
    if config.name == "adamw8bit":
        return eight_bit.AdamW8bit(groups, config, compiled)
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(groups, lr=config.lr, betas=betas, eps=config.eps, fused=True)


def state_bytes(config: OptimConfig, sizes: Iterable[int]) -> tuple[int, int]:
    """For parameters of these sizes: the state, and the temporaries of an update."""
    if config.name == "adamw":
        return 8 * sum(sizes), 0
    pieces = [piece for size in sizes for piece in eight_bit.piece_sizes(size)]
    state = (8 * n if n < eight_bit.SMALLEST else 2 * n + 8 * n // eight_bit.BLOCK for n in pieces)
    return sum(state), eight_bit.TEMPORARY_BYTES * max(pieces)


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """At once, so that the first step needs as much memory as any other."""
    if not isinstance(optimizer, eight_bit.AdamW8bit):
        for group in optimizer.param_groups:
            optimizer.state.update({p: zero_state(p) for p in group["params"]})


def zero_state(parameter: Tensor) -> dict[str, Tensor]:
    """Fused AdamW's state before its first step."""
    return {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def update_unless(
    skip: Tensor,
    optimizer: torch.optim.Optimizer,
    lr: float,
    through: torch.optim.Optimizer | None = None,
) -> None:
    """`through` is a library's wrapper around the optimizer."""
    if skip.device.type == "mps" and skip:  # before torch 2.13, its kernel ignores found_inf
        return
    outer = through or optimizer
    for group in outer.param_groups:
        group["lr"] = lr
    # A fused optimizer reads this on the device, and skips the update without a host sync.
    # With offload it is moved here, as the optimizer's own copy would not wait for the value.
    home = next(p.device for group in optimizer.param_groups for p in group["params"])
    optimizer.found_inf = skip.float().to(home)  # type: ignore[attr-defined]
    outer.step()
