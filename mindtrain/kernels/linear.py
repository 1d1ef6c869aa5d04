"""The product of a block's input and one of its matrices."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.kernels.choice import REFERENCE, REFERENCES, Kernels
from mindtrain.kernels.cpu_decoding import panel_linear, tiled_linear
from mindtrain.kernels.quantized import Quantized
from mindtrain.kernels.stored import Matrix, expanded, is_narrower, stored_linear


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the dtype of a matrix product on x, for operators that autocast does not know."""
    device = x.device.type
    is_cast = not x.is_meta and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else x.dtype


def block_linear(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, kernels: Kernels
) -> Tensor:
    """Evaluation is never in fp8, so that it scores the weights as they will be used."""
    if kernels.linear is None or kernels.linear == REFERENCE or not torch.is_grad_enabled():
        return linear(x, weight, bias, kernels)
    from mindtrain.kernels.float8 import fp8_linear

    dtype = compute_dtype(x)
    result = fp8_linear(
        x.flatten(0, -2).to(dtype), expanded(weight, dtype, kernels), kernels.linear
    )
    result = result.unflatten(0, x.shape[:-1])
    return result if bias is None else result + bias.to(dtype)


def linear(
    x: Tensor, weight: Matrix | None, bias: Tensor | None, kernels: Kernels = REFERENCES
) -> Tensor:
    """F.linear for any stored matrix, and faster where a CPU's BLAS would decode on one core.

    Without a weight, x is returned: it already holds the logits of a model that gives only those.
    """
    if weight is None:
        return x
    if isinstance(weight, Tensor) and weight.dim() == 3:
        return panel_linear(x, weight, bias)
    if is_narrower(weight, dtype := compute_dtype(x)):
        result = stored_linear(x.to(dtype), weight, kernels)
        return result if bias is None else result + bias.to(dtype)
    assert isinstance(weight, Tensor)
    is_decoding = not x.requires_grad and x.is_cpu and torch.is_inference_mode_enabled()
    return tiled_linear(x, weight, bias) if is_decoding else F.linear(x, weight, bias)


def working_weight(module: nn.Module, name: str) -> Tensor | Quantized:
    """Returns the parameter, or the quantized matrix or the 16-bit copy that stands in for it."""
    if (codes := getattr(module, f"{name}_codes", None)) is not None:
        return Quantized(codes, getattr(module, f"{name}_scales"))
    weight, copy = getattr(module, name), getattr(module, f"{name}_copy", None)
    return weight if copy is None else _WorkingCopy.apply(weight, copy)


class _WorkingCopy(torch.autograd.Function):
    """Computes with the 16-bit copy, and sends the gradient to the fp32 parameter."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None
