"""A few tokens' products on a CPU, which MKL's plain product runs at about half the possible speed.

The cure depends on the CPU's maker. On Intel's, a matrix is stored by columns. On AMD's, it is cut
into narrow panels, [rows / 16, columns, 16], whose products the cores share. A matrix that keeps
its usual layout is multiplied in tiles of rows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_PANEL_ROWS, _TILE_ROWS = 16, 32
_MOST_PANEL_TOKENS, _MOST_TILE_TOKENS = 160, 32  # With more, one plain product is faster.


def for_decoding(weight: Tensor, is_only_multiplied: bool) -> Tensor:
    """Returns it in the fastest layout. Panels are only for a matrix that `linear` alone reads."""
    if weight.dim() != 2 or weight.dtype != torch.float32:
        return weight
    cpu = torch.cpu.get_capabilities().get("cpu_name", "")
    if "AMD" in cpu and is_only_multiplied:
        return _as_panels(weight).contiguous()
    return weight.T.contiguous().T if "Intel" in cpu else weight


def in_layout_of(weight: Tensor, values: Tensor) -> Tensor:
    """Returns a view of a weight's new values that can be copied into it."""
    return _as_panels(values) if (weight.dim(), values.dim()) == (3, 2) else values


def _as_panels(matrix: Tensor) -> Tensor:
    return matrix if len(matrix) % _PANEL_ROWS else matrix.unflatten(0, (-1, _PANEL_ROWS)).mT


def panel_linear(x: Tensor, panels: Tensor, bias: Tensor | None) -> Tensor:
    count, width, _ = panels.shape
    tokens = x.flatten(0, -2)
    if tokens.shape[0] > _MOST_PANEL_TOKENS:
        return F.linear(x, panels.transpose(0, 1).reshape(width, -1).T, bias)
    return _joined(torch.bmm(tokens.expand(count, -1, -1), panels).transpose(0, 1), x, bias)


def tiled_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    tokens = x.flatten(0, -2)
    if len(tokens) > _MOST_TILE_TOKENS or len(weight) % _TILE_ROWS or not weight.is_contiguous():
        return F.linear(x, weight, bias)
    tiles = weight.unflatten(0, (-1, _TILE_ROWS))
    if len(tokens) == 1:  # In this order, MKL sees matrix-vector products.
        return _joined(torch.bmm(tiles, tokens.T.expand(len(tiles), -1, -1)), x, bias)
    return _joined(torch.bmm(tokens.expand(len(tiles), -1, -1), tiles.mT).transpose(0, 1), x, bias)


def _joined(parts: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    result = parts.reshape(*x.shape[:-1], -1)
    return result if bias is None else result + bias
