"""SwiGLU, of a product whose first half is the gate."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from mindtrain.kernels.choice import Kernels


def swiglu(x: Tensor, kernels: Kernels) -> Tensor:
    if kernels.swiglu == "triton":
        return _in_triton(x, None)
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


@torch.library.custom_op("mindtrain::swiglu", mutates_args=())
def _in_triton(x: Tensor, grad: Tensor | None) -> Tensor:
    """Given the result's gradient, it returns that of x."""
    from mindtrain.kernels.triton import swiglu

    out = _result_shape(x, grad)
    swiglu.swiglu(x, grad, out)
    return out


@_in_triton.register_fake
def _result_shape(x: Tensor, grad: Tensor | None) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // (2 if grad is None else 1))


def _save_input(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])


@once_differentiable
def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return _in_triton(*ctx.saved_tensors, grad), None


_in_triton.register_autograd(_backward, setup_context=_save_input)
