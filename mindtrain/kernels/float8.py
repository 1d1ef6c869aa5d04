"""Matrix products in fp8, by torchao, with one scale for each tensor. It is imported lazily."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

from mindtrain.kernels.choice import FP8_TILE


def _recipe(emulate: bool) -> tuple[object, Float8LinearConfig]:
    """torchao derives its products' settings only when it builds a layer."""
    config = Float8LinearConfig(emulate=emulate)
    with torch.device("meta"):
        return Float8Linear(1, 1, config=config).linear_mm_config, config


_RECIPES = {"fp8": _recipe(emulate=False), "fp8_emulated": _recipe(emulate=True)}


def fp8_linear(x: Tensor, weight: Tensor, kernel: str) -> Tensor:
    """Computes x @ weight.T, and both of its gradients, in fp8. x is [tokens, inputs]."""
    tokens = len(x)
    if padding := -tokens % FP8_TILE:  # The weight's gradient sums over the tokens.
        x = F.pad(x, (0, 0, 0, padding))
    return matmul_with_hp_or_float8_args.apply(x, weight.T, *_RECIPES[kernel])[:tokens]
