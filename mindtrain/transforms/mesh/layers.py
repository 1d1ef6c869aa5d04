"""Attention and the MLP on a mesh.

Tensor ranks each have some of the heads and of the MLP's width: they gather their tokens before
the first product, and sum and scatter them after the second. Context ranks trade tokens for heads
around attention (Ulysses), so that every attention kernel sees whole rows, packed ones too.
"""

import math
from typing import Any

import torch
from torch import Tensor

from mindtrain.kernels.choice import REFERENCES, Kernels
from mindtrain.kernels.linear import block_linear
from mindtrain.model.gpt import MLP, Attention, Linear
from mindtrain.transforms.mesh.axes import Axes, split_parameter, wrap_method


def split_attention(attention: Attention, axes: Axes) -> None:
    _split_products(attention.qkv, attention.out, axes)
    queries, keys, _ = (count // axes.tensor.size for count in attention.heads)
    # With fewer key heads than context ranks, several ranks get a copy of each.
    sent_keys = math.lcm(keys, axes.context.size)
    attention.heads = [count // axes.context.size for count in (queries, sent_keys, sent_keys)]
    if axes.context.size > 1:
        vars(attention.qkv).update(heads=(queries, keys, keys), key_copies=sent_keys // keys)
    wrap_method(attention.qkv, "forward", _project_to_heads, axes)
    wrap_method(attention.out, "forward", _project_from_heads, axes)


def split_mlp(mlp: MLP, axes: Axes) -> None:
    if axes.tensor.size > 1:
        _split_products(mlp.up, mlp.down, axes)
        wrap_method(mlp.up, "forward", _first_product, axes)
        wrap_method(mlp.down, "forward", _second_product, axes)


def _split_products(first: Linear, second: Linear, axes: Axes) -> None:
    """LoRA's factor on the divided side is divided too. The other is whole on every rank."""
    if (size := axes.tensor.size) == 1:
        return
    for name in ("weight", "bias"):
        split_parameter(first, name, axes, "tensor", 0, first.projections.values())
    for name, outputs in first.projections.items():
        split_parameter(first, f"{name}_b", axes, "tensor", 0)
        first.projections[name] = outputs // size  # in place, since LoRA reads the same dict
    for name in ("weight", *(f"{name}_a" for name in second.projections)):
        split_parameter(second, name, axes, "tensor", 1)
    second.__class__ = _PartialLinear


class _PartialLinear(Linear):
    """Its bias is added once, after the ranks' results are summed."""

    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        return block_linear(x, self.weight, None, kernels)


def _first_product(layer: Any, x: Tensor, kernels: Kernels) -> Tensor:
    return layer.local_forward(layer.axes.tensor.gather(x, -2), kernels)


def _second_product(layer: Any, x: Tensor, kernels: Kernels) -> Tensor:
    result = layer.local_forward(x, kernels)
    if layer.axes.tensor.size == 1:
        return result
    result = layer.axes.tensor.reduce_scatter(result, -2)
    return result if layer.bias is None else result + layer.bias


def _project_to_heads(layer: Any, x: Tensor, kernels: Kernels) -> Tensor:
    """Returns [rows, the whole length, this rank's queries, keys and values]."""
    fused, context = _first_product(layer, x, kernels), layer.axes.context
    if context.size == 1:
        return fused
    q, k, v = fused.unflatten(-1, (sum(layer.heads), -1)).split(layer.heads, dim=2)
    if layer.key_copies > 1:
        k, v = (x.repeat_interleave(layer.key_copies, dim=2) for x in (k, v))
    by_rank = [x.unflatten(2, (context.size, -1)).movedim(2, 0) for x in (q, k, v)]
    return context.exchange(torch.cat(by_rank, dim=3)).movedim(0, 1).flatten(1, 2).flatten(2)


def _project_from_heads(layer: Any, x: Tensor, kernels: Kernels) -> Tensor:
    if (context := layer.axes.context).size > 1:
        by_rank = x.unflatten(1, (context.size, -1)).movedim(1, 0)
        x = context.exchange(by_rank).movedim(0, 2).flatten(2)
    return _second_product(layer, x, kernels)
