"""Where a model's weights come from: a seed or a file, one named tensor at a time."""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from mindtrain.kernels.choice import Kernels
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt import GPT
from mindtrain.seeds import derive_seed

# From a parameter's name and whole shape to its fp32 value on the CPU.
WeightSource = Callable[[str, torch.Size], Tensor]

_RESIDUAL_WRITERS = ("out.weight", "down.weight", "ffn.down")


def initial_weight(seed: int, name: str, shape: torch.Size, std: float = 0.02) -> Tensor:
    """Depends on its arguments alone, so every backend and device starts from the same model."""
    if name.endswith(("bias", "_proj_b")):
        return torch.zeros(shape, device="cpu")
    if name.endswith("norm.weight"):
        return torch.ones(shape, device="cpu")
    if name.endswith("_proj_a"):  # the spread of PEFT's
        std = (3 * shape[1]) ** -0.5
    if name.endswith(_RESIDUAL_WRITERS):  # keeps the residual stream from growing with depth
        std /= math.sqrt(2 * (int(name.split(".")[1]) + 1))
    generator = torch.Generator().manual_seed(derive_seed(seed, "weight", name))
    return torch.empty(shape, device="cpu").normal_(std=std, generator=generator)


def empty_model(config: ModelConfig, kernels: Kernels | None = None) -> GPT:
    with torch.device("meta"):
        return GPT(config, kernels)


def load_model(
    config: ModelConfig,
    source: WeightSource,
    device: torch.device | str = "cpu",
    kernels: Kernels | None = None,
) -> GPT:
    model = empty_model(config, kernels)
    weights = {name: source(name, p.shape).to(device) for name, p in model.named_parameters()}
    model.load_state_dict(weights, assign=True)
    return model


@cache
def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in empty_model(config).named_parameters()}


def count_parameters(config: ModelConfig) -> int:
    return sum(shape.numel() for shape in parameter_shapes(config).values())
