"""Running each MLP on some tokens at a time, since its inner values are a block's largest."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.loss import MIN_CHUNK_TOKENS
from mindtrain.model.gpt import MLP


def tile_mlps(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MLP):  # All share one function, or each block would be compiled anew.
            module.forward = MethodType(_forward_in_tiles, module)  # type: ignore[method-assign]


def _forward_in_tiles(mlp: Any, x: Tensor, kernels: Kernels) -> Tensor:
    """A tile has as many inner values as a chunk of the loss has logits, and is recomputed."""

    def plain(tile: Tensor) -> Tensor:
        return MLP.forward(mlp, tile, kernels)

    tokens = max(MIN_CHUNK_TOKENS, kernels.chunk_logits // mlp.up.out_features)
    tiles = x.flatten(0, -2).split(1 << tokens.bit_length() - 1)
    if len(tiles) == 1:
        return plain(x)
    results = [checkpoint(plain, t, use_reentrant=False, preserve_rng_state=False) for t in tiles]
    return torch.cat(results).view(x.shape)
