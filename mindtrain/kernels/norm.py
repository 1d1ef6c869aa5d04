"""RMSNorm over the last dimension, computed in fp32 and returned in the input's dtype."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.kernels.choice import REFERENCE, Kernels


def rms_norm(x: Tensor, weight: Tensor, eps: float, kernels: Kernels) -> Tensor:
    if kernels.paged_attention and weight.dtype == x.dtype and kernels.norm != REFERENCE:
        return torch.rms_norm(x, weight.shape, weight, eps)  # In decoding, the rest costs as much.
    weight = weight.to(x.dtype)  # torch's fused kernel needs both in one dtype.
    if kernels.norm == "lean" and x.requires_grad and not torch.compiler.is_compiling():
        return _LeanRMSNorm.apply(x, weight, eps)
    if kernels.norm in ("lean", "fused"):
        with torch.autocast(x.device.type, enabled=False):  # Autocast would keep an fp32 copy.
            return F.rms_norm(x, weight.shape, weight, eps)
    return (x * _scale(x, eps) * weight).to(x.dtype)


def _scale(x: Tensor, eps: float) -> Tensor:
    return x.float().square().mean(dim=-1, keepdim=True).add(eps).rsqrt()


class _LeanRMSNorm(torch.autograd.Function):
    """Saves only what CUDA's kernel saves. torch's CPU kernel saves up to two more fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = _scale(x, eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normalised = x * scale
        product = grad * normalised
        grad_weight = product.flatten(0, -2).sum(dim=0)
        along_x = product.mul_(weight).mean(dim=-1, keepdim=True)
        del product
        return normalised.mul_(-along_x).addcmul_(grad, weight).mul_(scale), grad_weight, None
