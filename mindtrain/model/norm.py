"""Normalisation layers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.model.config import ModelConfig


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)  # torch's fused kernel needs them alike
        if x.device.type == "cpu" and x.requires_grad and not torch.compiler.is_compiling():
            return _LeanRMSNorm.apply(x, weight, self.eps)
        return F.rms_norm(x, self.normalized_shape, weight, self.eps)


class _LeanRMSNorm(torch.autograd.Function):
    """Keeps what CUDA's kernel keeps. On a CPU, torch's would keep up to two more fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = x.float().square().mean(dim=-1, keepdim=True).add(eps).rsqrt()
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


def make_norm(config: ModelConfig) -> nn.Module:
    kind = RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.hidden_size, eps=config.norm_eps)
