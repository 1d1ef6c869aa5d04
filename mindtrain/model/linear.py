"""The blocks' matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.kernels.choice import REFERENCES, Kernels
from mindtrain.kernels.linear import block_linear, working_weight
from mindtrain.model.config import ModelConfig
from mindtrain.model.lora import Parts, joint_factors


class Linear(nn.Linear):
    """One or several matrices, end to end, with the adapters that the config gives them."""

    def __init__(self, config: ModelConfig, inputs: int, parts: Parts, bias: bool) -> None:
        super().__init__(inputs, sum(parts.values()), bias)
        self.parts, self.lora_scale = dict(parts), config.lora_scale
        self.is_adapted = not config.adapted.isdisjoint(parts)
        for part, rows in parts.items():
            if part in config.adapted:
                setattr(self, f"{part}_a", nn.Parameter(torch.empty(config.lora_rank, inputs)))
                setattr(self, f"{part}_b", nn.Parameter(torch.empty(rows, config.lora_rank)))

    def forward(self, x: Tensor, kernels: Kernels = REFERENCES) -> Tensor:
        result = block_linear(x, working_weight(self, "weight"), self.bias, kernels)
        if not self.is_adapted:
            return result
        a, b = joint_factors(self.parts, lambda name: getattr(self, name, None))
        return result + F.linear(F.linear(x, a) * self.lora_scale, b)
