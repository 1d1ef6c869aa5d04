"""Starting ZeRO so that a rank reads, and holds, no more than it will keep.

The engine is built on blank weights. Each rank then fills its own share of the master weights,
and the model's weights are made from those.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.model.layout import Layout
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource, materialize
from mindtrain.optim.base import Groups


def allocate_replicated(
    model: nn.Module, spec: ModelSpec, weights: WeightSource, dtype: torch.dtype, device: Any
) -> None:
    """For stages 1 and 2. They copy the trained weights to a flat buffer, so one blank will do."""
    sizes = (info.shape.numel() for info in spec.parameters.values() if info.is_trained)
    blank = torch.zeros(max(sizes), dtype=dtype, device=device)

    def first_value(name: str, shape: torch.Size) -> Tensor:
        if spec.parameters[name].is_trained:
            return blank[: shape.numel()].view(shape).data
        return weights(name, shape).to(dtype)

    materialize(model, first_value, device)


def separate_lone_weights(groups: Groups) -> None:
    """The flat buffer of a group of one is that weight itself, and no copy."""
    for first, *others in (group["params"] for group in groups):
        if not others:
            first.data = first.data.clone()


def allocate_partitioned(
    model: nn.Module, config: dict[str, Any], dtype: torch.dtype, device: Any
) -> None:
    """For stage 3. One weight at a time is whole."""
    from deepspeed import zero

    def partition(parameter: nn.Parameter) -> None:
        zero.Init(nn.ParameterList([parameter]), config_dict_or_path=config)

    materialize(
        model, lambda _, shape: torch.zeros(shape, dtype=dtype, device=device), device, partition
    )


def publish_weights(engine: Any, shares: dict[str, tuple[Tensor, Layout]]) -> None:
    """Makes the model's weights from this rank's fp32 shares, as an update does."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer.update_lp_params()
        return
    for name, parameter in engine.module.named_parameters():
        share = shares[name][0].detach().view(-1)
        parameter.ds_tensor.data[: len(share)] = share
    # Or the first step would prefetch these with a block, and so hold that block twice.
    if small := engine.optimizer.persistent_parameters:
        small[0].all_gather(small)
