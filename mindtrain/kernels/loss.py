"""Losses straight from hidden states, without ever holding all the logits."""

from collections.abc import Callable, Iterator
from functools import partial, singledispatch
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import IGNORED
from mindtrain.kernels.choice import REFERENCE, Kernels
from mindtrain.kernels.fusion import fusable
from mindtrain.kernels.head_gradient import head_gradient
from mindtrain.kernels.linear import compute_dtype, linear
from mindtrain.kernels.stored import Matrix, is_narrower, stored_linear

# With fewer tokens, adding up the weight's gradient would cost more than the products.
MIN_CHUNK_TOKENS = 256


class HeadInputs(NamedTuple):
    hidden: Tensor  # [..., width], after the final norm
    weight: Any  # [vocabulary, width]; a Matrix, or None if `hidden` holds the logits already
    bias: Tensor | None
    kernels: Kernels

    def logits(self) -> Tensor:
        hidden, weight, bias, kernels = self
        if weight is None or is_narrower(weight, compute_dtype(hidden)):
            return linear(hidden, weight, bias, kernels)
        return F.linear(hidden, weight, bias)


# A model runs this in place of its output layer, and returns its named results.
Head = Callable[[HeadInputs], dict[str, Any]]
# Given a chunk's logits and its slice of the tokens, it returns the summed loss and its gradient.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def loss_head(targets: Tensor) -> Head:
    """Gives `loss`, summed over these targets."""
    return lambda inputs: {"loss": cross_entropy_sum(inputs, targets)}


@singledispatch  # sharded_loss.py has the version for a mesh
def cross_entropy_sum(
    inputs: HeadInputs, targets: Tensor, token_weights: Tensor | float = 1.0
) -> Tensor:
    """The fp32 sum of the targets' losses."""
    if inputs.kernels.loss_head == REFERENCE:
        return (_plain_losses(inputs.logits(), targets) * token_weights).sum()
    if not torch.is_grad_enabled():
        return (token_losses(inputs, targets) * token_weights).sum()
    scales, targets = ((targets != IGNORED) * token_weights).flatten(), targets.flatten()
    is_triton = inputs.kernels.cross_entropy == "triton"
    of_chunk = _chunk_in_triton if is_triton else _chunk_cross_entropy
    return chunked_loss(
        inputs, lambda logits, rows: of_chunk(logits, targets[rows], scales[rows]), may_pad=True
    )


def _for_products(inputs: HeadInputs, may_pad: bool) -> tuple[HeadInputs, int]:
    """A wider weight is cast once for all chunks. A narrower one is expanded by each product.

    Also returns how many rows of zeros have been added to the weight.
    """
    dtype, (_, weight, bias, kernels), padding = compute_dtype(inputs.hidden), inputs, 0
    if weight is not None and not is_narrower(weight, dtype):
        padding = -len(weight) % kernels.head_multiple if may_pad else 0
        weight = _padded(weight, padding, dtype)
    bias = None if bias is None else _padded(bias, padding, dtype)
    return inputs._replace(weight=weight, bias=bias), padding


def _padded(x: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    if not rows:
        return x.to(dtype)
    result = x.new_zeros(len(x) + rows, *x.shape[1:], dtype=dtype)
    result[: len(x)] = x
    return result


def _logits(hidden: Tensor, head: HeadInputs, padding: int) -> Tensor:
    logits = head._replace(hidden=hidden).logits()
    if padding:
        logits[:, -padding:] = -torch.inf
    return logits


def _plain_losses(logits: Tensor, targets: Tensor) -> Tensor:
    logits = logits.flatten(0, -2).float()
    losses = F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORED, reduction="none")
    return losses.view(targets.shape)


@singledispatch
@torch.no_grad()
def token_losses(inputs: HeadInputs, targets: Tensor) -> Tensor:
    """In fp32 and the targets' shape; zero where one is ignored."""
    flat = targets.flatten()
    losses = flat.float()
    for rows, logits in scoring_chunks(inputs):
        wanted = flat[rows]
        if inputs.kernels.cross_entropy == "triton":
            losses[rows] = _in_triton(logits(), wanted, (wanted != IGNORED).float(), False)[0]
        else:
            losses[rows] = _plain_losses(logits(), wanted)
    return losses.view(targets.shape)


def scoring_chunks(inputs: HeadInputs) -> Iterator[tuple[slice, Callable[[], Tensor]]]:
    """Yields a slice of the tokens, and a function for their logits, which may be padded."""
    hidden, (head, padding) = inputs.hidden.flatten(0, -2), _for_products(inputs, may_pad=True)
    for rows in chunks(hidden, head.weight, inputs.kernels.scoring_chunk_logits):
        yield rows, partial(_logits, hidden[rows], head, padding)


def cross_entropy_and_gradient(
    logits: Tensor, targets: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    """Both in fp32."""
    wanted, scales = targets.clamp(min=0)[:, None], scales[:, None]
    log_p = logits.log_softmax(dim=-1, dtype=torch.float32)
    loss = -(log_p.gather(1, wanted) * scales).sum()
    if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would be a second pass
        grad = log_p.exp() - (torch.arange(logits.shape[1], device=logits.device) == wanted).float()
    else:
        grad = log_p.exp_().scatter_add_(1, wanted, -torch.ones_like(scales))
    return loss, grad.mul_(scales)


@fusable
def _chunk_cross_entropy(logits: Tensor, targets: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    loss, grad = cross_entropy_and_gradient(logits, targets, scales)
    return loss, grad.to(logits.dtype)


def _chunk_in_triton(logits: Tensor, targets: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    losses, grad = _in_triton(logits, targets, scales, True)
    return losses.sum(), grad


@torch.library.custom_op("mindtrain::cross_entropy", mutates_args=())
def _in_triton(
    logits: Tensor, targets: Tensor, scales: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    from mindtrain.kernels.triton.cross_entropy import cross_entropy

    losses, grad = _result_shapes(logits, targets, scales, with_gradient)
    cross_entropy(logits, targets, scales, losses, grad if with_gradient else None)
    return losses, grad


@_in_triton.register_fake
def _result_shapes(
    logits: Tensor, targets: Tensor, scales: Tensor, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    return losses, logits.new_empty(logits.shape if with_gradient else 0)


def chunked_loss(inputs: HeadInputs, of_chunk: ChunkLoss, may_pad: bool = False) -> Tensor:
    """With `may_pad`, the logits may have further columns, of minus infinity."""
    return _ChunkedLoss.apply(inputs.hidden.flatten(0, -2), *inputs[1:], of_chunk, may_pad)


def chunks(hidden: Tensor, weight: Matrix | None, logits: int) -> list[slice]:
    """Their size is a power of two, so usual batches have one shape and one compiled graph."""
    size = max(MIN_CHUNK_TOKENS, logits // (hidden.shape[1] if weight is None else len(weight)))
    size = 1 << size.bit_length() - 1
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Any,
        bias: Tensor | None,
        kernels: Kernels,
        of_chunk: ChunkLoss,
        may_pad: bool,
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        head, padding = _for_products(HeadInputs(hidden, weight, bias, kernels), may_pad)
        wanted = zip((hidden, bias), ctx.needs_input_grad[::2], strict=False)
        grad_hidden, grad_bias = (
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in wanted
        )
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = head_gradient(weight, len(hidden), dtype, kernels, padding)
        ctx.gradients = grad_hidden, grad_weight, grad_bias
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows in chunks(hidden, head.weight, kernels.chunk_logits):
            x = hidden[rows].to(dtype)
            loss, grad = of_chunk(_logits(x, head, padding), rows)
            total += loss
            if grad_bias is not None:
                grad_bias += grad.sum(dim=0, dtype=torch.float32)[: len(grad_bias)]
            if grad_hidden is not None:
                grad_hidden[rows] = _project_back(grad, head.weight, kernels)
            if grad_weight is not None:
                grad_weight.add(grad, x)
            del grad
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.gradients
        del ctx.gradients  # scaled in place, so good for one backward pass
        hidden, bias = (None if g is None else g.mul_(grad_total) for g in (hidden, bias))
        return hidden, weight and weight.finish(grad_total), bias, None, None, None


def _project_back(grad: Tensor, weight: Any, kernels: Kernels) -> Tensor:
    if weight is not None and is_narrower(weight, grad.dtype):
        return stored_linear(grad, weight, kernels, transposed=True)
    return grad if weight is None else grad @ weight
