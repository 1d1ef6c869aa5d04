"""One matrix product per expert, as a single differentiable operator.

torch's grouped_mm ignores CPU autocast, needs aligned strides, and rejects fp32 when compiled or
traced. Behind an operator of our own it runs where it can, and a loop runs elsewhere.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.model.autocast import compute_dtype


def grouped_linear(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """x: [tokens, in], sorted by group; weights: [groups, out, in]; ends: [groups], int32."""
    dtype = compute_dtype(x)
    return _grouped_mm(x.to(dtype), weights.to(dtype).mT, ends)


@torch.library.custom_op("mindtrain::grouped_mm", mutates_args=())
def _grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """With a 3-D b, `ends` divides a's rows. With a 2-D b, it divides the inner dimension."""
    feature_sizes = b.shape[1:] if b.dim() == 3 else (a.shape[0], b.shape[1])
    if _has_kernel(a.device) and all(size * a.element_size() % 16 == 0 for size in feature_sizes):
        return F.grouped_mm(a, b, offs=ends)
    cuts = ends[:-1].tolist()
    if b.dim() == 3:
        return torch.cat([x @ w for x, w in zip(a.tensor_split(cuts), b, strict=True)])
    pairs = zip(a.tensor_split(cuts, dim=1), b.tensor_split(cuts), strict=True)
    return torch.stack([x @ y for x, y in pairs])


def _has_kernel(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu"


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
