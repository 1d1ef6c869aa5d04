"""Rotating queries and keys by their positions' angles, in the rotate-half layout."""

from typing import Any

import torch
from torch import Tensor

from mindtrain.kernels.choice import Kernels


def rotate(x: Tensor, table: Tensor, kernels: Kernels) -> Tensor:
    """x: [rows, length, heads, head_width]; table: [2, (rows,) length, 1, head_width / 2]."""
    if kernels.rope == "triton":
        return _rotate_in_triton(x, table, False)
    cos, sin = table
    first, second = x.chunk(2, dim=-1)
    halves = (first * cos - second * sin, second * cos + first * sin)
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)


@torch.library.custom_op("mindtrain::rotate", mutates_args=())
def _rotate_in_triton(x: Tensor, table: Tensor, backwards: bool) -> Tensor:
    from mindtrain.kernels.triton import rope

    return rope.rotate(x, table, backwards)


@_rotate_in_triton.register_fake
def _result_shape(x: Tensor, table: Tensor, backwards: bool) -> Tensor:
    return x.new_empty(x.shape)


def _save_table(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, table, ctx.backwards = inputs
    ctx.save_for_backward(table)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _rotate_in_triton(grad, *ctx.saved_tensors, not ctx.backwards), None, None


_rotate_in_triton.register_autograd(_backward, setup_context=_save_table)
