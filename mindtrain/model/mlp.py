"""The feed-forward half of a dense block."""

import torch.nn.functional as F
from torch import Tensor, nn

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

    def forward(self, x: Tensor) -> Tensor:
        return self.down(activate(self.up(x), self.activation))


class DenseFeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.norm = make_norm(config)
        self.mlp = MLP(config, config.ffn_width)

    def forward(self, x: Tensor, members: Tensor | None) -> tuple[Tensor, None]:
        """The signature of MixtureOfExperts, with no routing to report."""
        return self.mlp(self.norm(x)), None
