"""Products with a matrix that is stored narrower than it is computed with.

It is expanded a tile at a time, and again in the backward pass. That happens inside an operator of
our own, so that neither autograd nor the compiler can keep the expanded matrix.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.quantized import Quantized


@dataclass(frozen=True)
class Widened:
    """A stored matrix with further columns, which joining them would expand."""

    matrix: Tensor | Quantized
    columns: Tensor

    def __len__(self) -> int:
        return len(self.columns)


Matrix = Tensor | Quantized | Widened


def is_narrower(weight: Matrix, dtype: torch.dtype) -> bool:
    return not isinstance(weight, Tensor) or weight.dtype == torch.bfloat16 != dtype


def stored_linear(x: Tensor, weight: Matrix, kernels: Kernels, transposed: bool = False) -> Tensor:
    """Returns x @ weight.T in x's dtype, or x @ weight if `transposed`."""
    if isinstance(weight, Widened):
        if transposed:
            own = stored_linear(x, weight.matrix, kernels, True)
            return torch.cat((own, x @ weight.columns), dim=-1)
        x, more = x.tensor_split([weight.matrix.shape[-1]], dim=-1)
        own = stored_linear(x, weight.matrix, kernels)
        return own.flatten(0, -2).addmm_(more.flatten(0, -2), weight.columns.T).view(own.shape)
    if kernels.stored in (REFERENCE, None):
        return x @ weight.to(x.dtype) if transposed else F.linear(x, weight.to(x.dtype))
    parts = (weight, None) if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    result = _stored_mm(x.flatten(0, -2), *parts, transposed, kernels.stored, kernels.tile)
    return result.unflatten(0, x.shape[:-1])


def expanded(weight: Tensor | Quantized, dtype: torch.dtype, kernels: Kernels) -> Tensor:
    """The whole matrix, for a product that has no tiles."""
    if isinstance(weight, Tensor) or kernels.stored in (REFERENCE, None):
        return weight.to(dtype)
    return _expand(weight.codes, weight.scales, dtype, kernels.stored)


def row_tiles(shape: torch.Size, tile: int) -> Iterator[slice]:
    count = max(64, tile // shape[-1] // 64 * 64)
    return (slice(start, start + count) for start in range(0, shape[0], count))


def workspace_bytes(
    x: Tensor, weight: Tensor, scales: Tensor | None, _: bool, kernel: str, tile: int
) -> int:
    """What `stored_mm` holds beside its inputs and result, for the planner."""
    shape = _matrix(weight, scales).shape
    count = min(shape[0], next(row_tiles(shape, tile)).stop) * shape[1]
    # torch's operators make fp32 values, from indices in int32.
    return count * (x.itemsize if scales is None or kernel == "triton" else 6)


def _matrix(weight: Tensor, scales: Tensor | None) -> Tensor | Quantized:
    return weight if scales is None else Quantized(weight, scales)


def _expanded(matrix: Tensor | Quantized, dtype: torch.dtype, kernel: str) -> Tensor:
    if isinstance(matrix, Tensor) or kernel != "triton":
        return matrix.to(dtype)
    from mindtrain.kernels.triton.dequantize import dequantize

    return dequantize(matrix, dtype)


@torch.library.custom_op("mindtrain::expand_quantized", mutates_args=())
def _expand(codes: Tensor, scales: Tensor, dtype: torch.dtype, kernel: str) -> Tensor:
    return _expanded(Quantized(codes.detach(), scales), dtype, kernel)


@_expand.register_fake
def _expanded_shape(codes: Tensor, scales: Tensor, dtype: torch.dtype, kernel: str) -> Tensor:
    return codes.new_empty(Quantized(codes, scales).shape, dtype=dtype)


@torch.library.custom_op("mindtrain::stored_mm", mutates_args=())
def _stored_mm(
    x: Tensor, weight: Tensor, scales: Tensor | None, transposed: bool, kernel: str, tile: int
) -> Tensor:
    matrix = _matrix(weight, scales)
    result = _result_shape(x, weight, scales, transposed, kernel, tile)
    for rows in row_tiles(matrix.shape, tile):
        part = _expanded(matrix[rows], x.dtype, kernel)
        if transposed:
            result.addmm_(x[:, rows], part, beta=1 if rows.start else 0)
        else:
            torch.mm(x, part.T, out=result[:, rows])
        del part
    return result


@_stored_mm.register_fake
def _result_shape(
    x: Tensor, weight: Tensor, scales: Tensor | None, transposed: bool, kernel: str, tile: int
) -> Tensor:
    return x.new_empty(len(x), _matrix(weight, scales).shape[1 if transposed else 0])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scales, *ctx.options = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight, scales), (transposed, *options) = ctx.saved_tensors, ctx.options
    grad_x = grad_weight = None
    if ctx.needs_input_grad[0]:
        grad_x = _stored_mm(grad, weight, scales, not transposed, *options)
    if ctx.needs_input_grad[1]:
        grad_weight = (x.T @ grad if transposed else grad.T @ x).to(weight.dtype)
    return grad_x, grad_weight, None, None, None, None


_stored_mm.register_autograd(_backward, setup_context=_save_inputs)
