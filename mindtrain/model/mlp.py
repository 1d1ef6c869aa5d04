"""The feed-forward half of a dense block."""

import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.kernels.attention import AttentionContext
from mindtrain.kernels.choice import Kernels
from mindtrain.model.config import ModelConfig
from mindtrain.model.linear import Linear
from mindtrain.model.norm import make_norm


def up_width(config: ModelConfig, width: int) -> int:
    """SwiGLU's gate and up projections are one matrix, the gate's rows first."""
    return 2 * width if config.activation == "swiglu" else width


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "swiglu":
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up
    return F.relu(x) if activation == "relu" else F.gelu(x, approximate="tanh")


class MLP(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.activation = config.activation
        parts = {"gate_proj": width} if config.activation == "swiglu" else {}
        self.up = Linear(config, config.hidden_size, parts | {"up_proj": width}, config.ffn_bias)
        self.down = Linear(config, width, {"down_proj": config.hidden_size}, config.ffn_bias)

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        # With a reshape between ReLU and `down`, the compiler would keep a mask beside its output.
        inner = activate(self.up(x.flatten(0, -2), kernels), self.activation)
        return self.down(inner, kernels).view(x.shape)


class DenseFeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = make_norm(config)
        self.mlp = MLP(config, config.ffn_width)

    def forward(
        self, x: Tensor, context: AttentionContext, kernels: Kernels
    ) -> tuple[Tensor, None]:
        """The signature of MixtureOfExperts, with no routing to report."""
        return self.mlp(self.norm(x, kernels), kernels), None
