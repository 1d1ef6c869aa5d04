"""One matrix product per expert, as a single differentiable operator.

torch's grouped_mm ignores CPU autocast, needs aligned strides, and rejects fp32 when compiled or
traced. Behind an operator of our own it runs where it can, and a loop runs elsewhere. On most
cards it is itself a loop, which reads the groups' sizes from the device in every call.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.model.autocast import compute_dtype


def group_ends(sizes: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a loop will need them, they go to the host here: once for a layer's six products."""
    ends = sizes.cumsum(dim=0).int()
    return ends if _has_kernel(sizes.device.type, sizes.device.index, dtype) else ends.cpu()


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """x: [tokens, in], sorted by group; weights: [groups, out, in]; ends: [groups], int32."""
    dtype = compute_dtype(x)
    return _grouped_mm(x.to(dtype), weights.to(dtype).mT, ends)


@torch.library.custom_op("mindtrain::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """With a 3-D b, `ends` divides a's rows. With a 2-D b, it divides the inner dimension."""
    feature_sizes = b.shape[1:] if b.dim() == 3 else (a.shape[0], b.shape[1])
    if ends.device == a.device and all(size * a.itemsize % 16 == 0 for size in feature_sizes):
        return F.grouped_mm(a, b, offs=ends)
    cuts, result = ends[:-1].tolist(), _result_shape(a, b, ends)
    if b.dim() == 3:
        groups = zip(a.tensor_split(cuts), b, result.tensor_split(cuts), strict=True)
    else:
        groups = zip(a.tensor_split(cuts, dim=1), b.tensor_split(cuts), result, strict=True)
    for x, y, out in groups:
        torch.mm(x, y, out=out)
    return result


@torch.compiler.assume_constant_result
def _has_kernel(device: str, index: int | None, dtype: torch.dtype) -> bool:
    if device == "cuda":  # Blackwell's has been reported to give an empty group a gradient
        return dtype == torch.bfloat16 and torch.cuda.get_device_capability(index)[0] == 9
    return device == "cpu"


@_grouped_mm.register_fake
def _result_shape(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    groups = () if b.dim() == 3 else (ends.shape[0],)
    return a.new_empty(*groups, a.shape[0], b.shape[-1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
    x, weights, ends = ctx.saved_tensors
    grad = grad.contiguous()
    grad_weights = _grouped_mm(grad.mT, x, ends).mT if ctx.needs_input_grad[1] else None
    return _grouped_mm(grad, weights.mT, ends), grad_weights, None


_grouped_mm.register_autograd(_backward, setup_context=_save_inputs)
