"""The product of a block's input and one of its matrices."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.kernels.choice import REFERENCE, REFERENCES, Kernels
from mindtrain.kernels.quantized import Quantized
from mindtrain.kernels.stored import Matrix, expanded, is_narrower, stored_linear

_FEW_TOKENS, _TILE_ROWS = 32, 32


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
    if is_narrower(weight, dtype := compute_dtype(x)):
        result = stored_linear(x.to(dtype), weight, kernels)
        return result if bias is None else result + bias.to(dtype)
    assert isinstance(weight, Tensor)
    is_decoding = not x.requires_grad and x.is_cpu and torch.is_inference_mode_enabled()
    if not (is_decoding and weight.is_contiguous()):
        return F.linear(x, weight, bias)
    tokens = x.flatten(0, -2)
    if len(tokens) > _FEW_TOKENS or len(weight) % _TILE_ROWS:
        return F.linear(x, weight, bias)
    tiles = weight.unflatten(0, (-1, _TILE_ROWS))
    columns = torch.bmm(tokens.expand(len(tiles), -1, -1), tiles.mT)
    result = columns.transpose(0, 1).reshape(*x.shape[:-1], -1)
    return result if bias is None else result + bias


def for_decoding(weight: Tensor, device: torch.device) -> Tensor:
    """Stores a matrix by columns on Intel's CPUs, where a few tokens' product is then faster."""
    is_intel = device.type == "cpu" and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
    is_fp32_matrix = weight.dim() == 2 and weight.dtype == torch.float32
    return weight.T.contiguous().T if is_intel and is_fp32_matrix else weight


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
