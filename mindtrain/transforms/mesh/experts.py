"""A mixture of experts on a mesh. Each token travels to its experts' ranks and back."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.kernels.choice import Kernels
from mindtrain.model.moe import MixtureOfExperts
from mindtrain.transforms.mesh.axes import Axes, split_parameter, wrap_method


def split_experts(moe: MixtureOfExperts, axes: Axes) -> None:
    wrap_method(moe, "router_stats", _router_stats, axes)
    if axes.expert.size > 1:
        for name in ("up", "down"):
            split_parameter(moe, name, axes, "expert", 0)
        wrap_method(moe, "apply_experts", _apply_experts, axes)


def _router_stats(moe: Any, probabilities: Tensor, visits: Tensor, *rest: Any) -> Tensor:
    """The balance loss is per document, and a document may lie on several ranks."""
    whole = (moe.axes.all_tokens(x, 1) for x in (probabilities, visits))
    return moe.local_router_stats(*whole, *rest)


def _apply_experts(moe: Any, tokens: Tensor, load: Tensor, kernels: Kernels) -> Tensor:
    axis = moe.axes.expert
    load = load.view(axis.size, -1)  # [ranks, a rank's experts]
    arriving = axis.exchange(load)
    sent, received = axis.row_counts(load.sum(dim=1), arriving.sum(dim=1), len(tokens))
    # One row of zeros goes to the last expert, so that no kernel is ever given an empty matrix.
    tokens = F.pad(axis.exchange(tokens, sent, received), (0, 0, 0, 1))
    arriving[-1, -1] += 1
    runs = arriving.flatten().cumsum(dim=0)
    rows = torch.arange(tokens.shape[0], device=tokens.device)
    order = (torch.searchsorted(runs, rows, right=True) % load.shape[1]).argsort(stable=True)
    tokens = tokens.index_select(0, order)  # by expert, where they came by rank
    outputs = moe.local_apply_experts(tokens, arriving.sum(dim=0), kernels)
    return axis.exchange(outputs.index_select(0, order.argsort()[:-1]), received, sent)
