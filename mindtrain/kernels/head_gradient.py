"""The output layer's own gradient, made from that of each chunk of logits."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.stored import row_tiles
from mindtrain.kernels.sums import add_rounded, gradient_of
from mindtrain.seeds import derive_seed


class HeadGradient(Protocol):
    def add(self, grad: Tensor, x: Tensor) -> None:
        """Takes the gradient of the next chunk's logits, and that chunk's hidden states."""

    def finish(self, scale: Tensor) -> Tensor | None:
        """Returns what autograd gets. It runs in the backward pass, and only once."""


def head_gradient(
    weight: Tensor, tokens: int, dtype: torch.dtype, kernels: Kernels, padding: int
) -> HeadGradient:
    """Returns the way that holds the least, for logits in this dtype and with further columns."""
    is_bf16 = weight.dtype == torch.bfloat16 and kernels.stream_dtype is not None
    is_tiled = is_bf16 and kernels.loss_head == "tiled"
    if is_bf16 and 0 < tokens * dtype.itemsize < weight.shape[1] * (2 if is_tiled else 4):
        return _Deferred(weight, kernels)
    return _SumInBf16(weight, kernels) if is_tiled else _SumInFp32(weight, kernels, padding)


class _SumInFp32:
    def __init__(self, weight: Tensor, kernels: Kernels, padding: int) -> None:
        (self._rows, width), self._kernels = weight.shape, kernels
        self._total = weight.new_zeros(self._rows + padding, width, dtype=torch.float32)

    def add(self, grad: Tensor, x: Tensor) -> None:
        total = self._total
        if grad.dtype == torch.float32:
            total.addmm_(grad.T, x)
        elif self._kernels.loss_head == "chunked_fp32_out":
            torch.addmm(total, grad.T, x, out_dtype=torch.float32, out=total)
        else:
            # No loss scale reaches this product, so keep a chunk's sum inside fp16's range.
            headroom = 64.0 if grad.dtype == torch.float16 else 1.0
            total.add_(grad.T @ (x / headroom), alpha=headroom)

    def finish(self, scale: Tensor) -> Tensor:
        return self._total.mul_(scale)[: self._rows]


class _SumInBf16:
    def __init__(self, weight: Tensor, kernels: Kernels) -> None:
        self._total, self._kernels, self._tokens = torch.zeros_like(weight), kernels, 0

    def add(self, grad: Tensor, x: Tensor) -> None:
        # The key need not change with the step, as the values that it rounds are ever new.
        key = derive_seed(0, "head", self._tokens) if self._tokens else None
        _add_product(self._total, [grad], _widened(x), key, self._kernels)
        self._tokens += len(x)

    def finish(self, scale: Tensor) -> Tensor:
        return self._total.mul_(scale)


class _Deferred:
    """Few tokens' logits take less room than the weight's gradient, so they wait in its place."""

    def __init__(self, weight: Tensor, kernels: Kernels) -> None:
        self._weight, self._kernels = weight, kernels
        self._grads: list[Tensor] = []
        self._inputs: list[Tensor] = []

    def add(self, grad: Tensor, x: Tensor) -> None:
        self._grads.append(grad)
        self._inputs.append(x)

    def finish(self, scale: Tensor) -> Tensor | None:
        x = _widened(torch.cat(self._inputs)).mul_(scale)

        def add(total: Tensor, key: int | None) -> None:
            _add_product(total, self._grads, x, key, self._kernels)

        return gradient_of(self._weight, torch.empty_like, add)


def _widened(x: Tensor) -> Tensor:
    """The product leaves fp16, whose range is too small for it."""
    return x.float() if x.dtype == torch.float16 else x


def _add_product(
    total: Tensor, grads: list[Tensor], x: Tensor, key: int | None, kernels: Kernels
) -> None:
    """total += cat(grads).T @ x in bf16. Without a key, the total has no value yet."""
    _add_in_tiles(total, grads, x, key, kernels.tile, kernels.piece, kernels.rounding or REFERENCE)


@torch.library.custom_op("mindtrain::add_in_tiles", mutates_args=["total"])
def _add_in_tiles(
    total: Tensor,
    grads: Sequence[Tensor],
    x: Tensor,
    key: int | None,
    tile: int,
    piece: int,
    rounding: str,
) -> None:
    """It needs no large temporary, and is an operator so that the planner need not trace tiles."""
    for rows in row_tiles(total.shape, tile):
        grad = torch.cat([grad[:, rows] for grad in grads]).to(x.dtype)
        if key is None:
            total[rows] = grad.T @ x
        else:
            kernels = Kernels(rounding=rounding, piece=piece)
            add_rounded(total[rows], grad.T @ x, key + rows.start * total.shape[1], kernels)


def workspace_bytes(
    total: Tensor,
    grads: Sequence[Tensor],
    x: Tensor,
    key: int | None,
    tile: int,
    piece: int,
    rounding: str,
) -> int:
    """What `add_in_tiles` holds beside its inputs, for the planner."""
    rows = min(len(total), next(row_tiles(total.shape, tile)).stop)
    # The reference's rounding holds a piece's sum, its noise, and a step of the hash.
    rounded = min(piece, rows * total.shape[1]) * (key is not None and rounding == REFERENCE)
    return rows * sum(x.shape) * x.itemsize + 12 * rounded
