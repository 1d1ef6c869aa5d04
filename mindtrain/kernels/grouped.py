"""One matrix product per expert, as a single differentiable operator.

torch's grouped_mm ignores CPU autocast, and rejects fp32 when compiled or traced. Behind an
operator of our own, it, our Triton kernel and the reference loop all look alike to autograd, the
compiler and the planner.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.linear import compute_dtype
from mindtrain.kernels.quantized import Quantized
from mindtrain.kernels.stored import expanded


def group_ends(sizes: Tensor, kernels: Kernels) -> Tensor:
    """The reference loop needs the ends on the host. It waits once here, not in each product."""
    ends = sizes.cumsum(dim=0).int()
    return ends.cpu() if kernels.grouped_mm == REFERENCE else ends


def reorder(x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
    """Returns x[sources], which has each row equally often. `places` lists where, row by row."""
    return _Reorder.apply(x, sources, places)


class _Reorder(torch.autograd.Function):
    """Its backward pass gathers too. That of index_select scatters, by slow atomic additions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.copies = len(sources) // max(1, len(x))
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        grad = grad.index_select(0, places)
        if ctx.copies > 1:
            grad = grad.unflatten(0, (-1, ctx.copies)).sum(dim=1, dtype=grad.dtype)
        return grad, None, None


def grouped_linear(
    x: Tensor, weights: Tensor | Quantized, ends: Tensor, kernels: Kernels
) -> Tensor:
    """x: [tokens, in], sorted by group; weights: [groups, out, in]; ends: [groups], int32."""
    dtype = compute_dtype(x)
    return _grouped_mm(x.to(dtype), expanded(weights, dtype, kernels).mT, ends, kernels.grouped_mm)


@torch.library.custom_op("mindtrain::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor, kernel: str) -> Tensor:
    """With a 3-D b, `ends` divides a's rows. With a 2-D b, it divides the inner dimension."""
    if kernel == "torch":
        return F.grouped_mm(a, b, offs=ends)
    result = _result_shape(a, b, ends, kernel)
    if kernel == "triton":
        from mindtrain.kernels.triton import grouped

        grouped.grouped_mm(a, b, ends, result)
        return result
    cuts = ends[:-1].tolist()
    if b.dim() == 3:
        groups = zip(a.tensor_split(cuts), b, result.tensor_split(cuts), strict=True)
    else:
        groups = zip(a.tensor_split(cuts, dim=1), b.tensor_split(cuts), result, strict=True)
    for x, y, out in groups:
        torch.mm(x, y, out=out)
    return result


@_grouped_mm.register_fake
def _result_shape(a: Tensor, b: Tensor, ends: Tensor, kernel: str) -> Tensor:
    groups = () if b.dim() == 3 else (ends.shape[0],)
    return a.new_empty(*groups, a.shape[0], b.shape[-1])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.kernel = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
    x, weights, ends = ctx.saved_tensors
    grad = grad.contiguous()
    grad_weights = _grouped_mm(grad.mT, x, ends, ctx.kernel).mT if ctx.needs_input_grad[1] else None
    return _grouped_mm(grad, weights.mT, ends, ctx.kernel), grad_weights, None, None


_grouped_mm.register_autograd(_backward, setup_context=_save_inputs)
