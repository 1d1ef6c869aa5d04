"""Parameter groups and optimizers."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.kernels.choice import REFERENCE, REFERENCES, Kernels
from mindtrain.optim import eight_bit
from mindtrain.optim.config import OptimConfig
from mindtrain.optim.muon import MOMENTUM, Muon

Groups = list[dict[str, Any]]


Matrices = Mapping[str, list[int]]  # the hidden parameters, with the rows of each matrix in them


def parameter_groups(
    config: OptimConfig, named: Iterable[tuple[str, nn.Parameter]], matrices: Matrices
) -> Groups:
    decayed: list[nn.Parameter] = []
    undecayed: list[nn.Parameter] = []
    hidden: dict[nn.Parameter, list[int]] = {}
    for name, parameter in named:
        if not parameter.requires_grad:
            continue
        if config.name == "muon" and name in matrices:
            hidden[parameter] = matrices[name]
        else:  # by name, because a sharded parameter may have lost its shape
            (undecayed if name.endswith(("bias", "norm.weight")) else decayed).append(parameter)
    groups: Groups = [
        {"params": decayed, "weight_decay": config.weight_decay},
        {"params": undecayed, "weight_decay": 0.0},
        {"params": list(hidden), "weight_decay": config.weight_decay, "matrices": hidden},
    ]
    return [group for group in groups if group["params"]]


def make_optimizer(
    config: OptimConfig,
    groups: Groups,
    kernels: Kernels = REFERENCES,
    compiled: bool = False,
    dtype: torch.dtype = torch.float32,
) -> torch.optim.Optimizer:
    if config.name == "adamw8bit":
        return eight_bit.AdamW8bit(groups, config, kernels, compiled)
    if config.name == "muon":
        return Muon(groups, config, in_bf16=dtype == torch.bfloat16)
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(groups, lr=config.lr, betas=betas, eps=config.eps, fused=True)


def state_bytes(
    config: OptimConfig, sizes: Mapping[str, int], matrices: Matrices, kernels: Kernels
) -> tuple[int, int]:
    """For parameters of these sizes: the state, and the temporaries of an update."""
    if config.name == "adamw":
        return 8 * sum(sizes.values()), 0
    if config.name == "muon":
        largest = max(sizes[name] * max(rows) // sum(rows) for name, rows in matrices.items())
        return sum(
            size * (4 if name in matrices else 8) for name, size in sizes.items()
        ), 16 * largest
    pieces = [piece for size in sizes.values() for piece in eight_bit.piece_sizes(size)]
    state = (8 * n if n < eight_bit.SMALLEST else 2 * n + 8 * n // eight_bit.BLOCK for n in pieces)
    temporaries = eight_bit.TEMPORARY_BYTES * max(pieces) if kernels.adamw8bit == REFERENCE else 0
    return sum(state), temporaries


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """At once, so that the first step needs as much memory as any other."""
    if not isinstance(optimizer, eight_bit.AdamW8bit):
        for group in optimizer.param_groups:
            optimizer.state.update({p: zero_state(p, "matrices" in group) for p in group["params"]})


def zero_state(parameter: Tensor, for_muon: bool = False) -> dict[str, Tensor]:
    """Fused AdamW's state before its first step, or Muon's."""
    if for_muon:
        return {MOMENTUM: torch.zeros_like(parameter)}
    return {
        "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
        "exp_avg": torch.zeros_like(parameter),
        "exp_avg_sq": torch.zeros_like(parameter),
    }


def update_unless(skip: Tensor, optimizer: torch.optim.Optimizer, lr: float) -> None:
    if skip.device.type == "mps" and skip:  # before torch 2.13, its kernel ignores found_inf
        return
    for group in optimizer.param_groups:
        group["lr"] = lr
    # A fused optimizer reads this on the device, and skips the update without a host sync.
    # With offload it is moved here, as the optimizer's own copy would not wait for the value.
    home = next(p.device for group in optimizer.param_groups for p in group["params"])
    optimizer.found_inf = skip.float().to(home)  # type: ignore[attr-defined]
    optimizer.step()
