"""Normalisation layers."""

from torch import Tensor, nn

from mindtrain.kernels.choice import REFERENCES, Kernels
from mindtrain.kernels.norm import rms_norm
from mindtrain.model.config import ModelConfig


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        return rms_norm(x, self.weight, self.eps, kernels)


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        return super().forward(x)  # torch's is fused on every device


def make_norm(config: ModelConfig) -> nn.Module:
    kind = RMSNorm if config.norm == "rms" else LayerNorm
    return kind(config.hidden_size, eps=config.norm_eps)
