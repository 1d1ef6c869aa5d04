"""Running each MLP on some tokens at a time, since its inner values are a block's largest."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.loss import MIN_CHUNK_TOKENS
from mindtrain.model.gpt import MLP

# With more, attention would hold the peak anyway, and compiling and planning would take longer.
_MOST_TILES = 8


def tile_mlps(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, MLP):  # All share one function, or each block would be compiled anew.
            module.forward = MethodType(_forward_in_tiles, module)  # type: ignore[method-assign]


def _forward_in_tiles(mlp: Any, x: Tensor, kernels: Kernels) -> Tensor:
    """Each tile is recomputed in the backward pass."""

    def plain(tile: Tensor) -> Tensor:
        return MLP.forward(mlp, tile, kernels)

    tokens = x.flatten(0, -2)
    least = max(MIN_CHUNK_TOKENS, kernels.tile // mlp.up.out_features)
    tiles = tokens.split(max(1 << least.bit_length() - 1, -(-len(tokens) // _MOST_TILES)))
    if len(tiles) == 1:
        return plain(x)
    results = [checkpoint(plain, t, use_reentrant=False, preserve_rng_state=False) for t in tiles]
    return torch.cat(results).view(x.shape)
