"""Parameter groups and optimizers."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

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


def make_optimizer(config: OptimConfig, groups: Groups) -> torch.optim.Optimizer:
    betas = (config.beta1, config.beta2)
    return torch.optim.AdamW(groups, lr=config.lr, betas=betas, eps=config.eps, fused=True)
