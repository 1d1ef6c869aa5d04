"""Losses straight from hidden states, without ever holding all the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.data.rows import IGNORED
from mindtrain.model.autocast import compute_dtype
from mindtrain.model.fusion import fusable
from mindtrain.model.gpt import Head

# A CPU wants chunks that stay in its cache; a GPU wants few, large launches.
CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26, "mps": 2**24}
# With fewer tokens, adding up the weight's gradient would cost more than the products.
MIN_CHUNK_TOKENS = 256

# From some tokens' logits, and which tokens they are, to their summed loss and its gradient.
ChunkLoss = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


def loss_head(targets: Tensor) -> Head:
    """For GPT.forward: gives `loss`, summed over these targets."""
    return lambda hidden, weight, bias: {"loss": cross_entropy_sum(hidden, weight, bias, targets)}


def cross_entropy_sum(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    token_weights: Tensor | float = 1.0,
) -> Tensor:
    """The fp32 sum of the targets' losses. hidden: [..., width]; weight: [vocabulary, width]."""
    if not torch.is_grad_enabled():
        return (token_losses(hidden, weight, bias, targets) * token_weights).sum()
    scales, targets = ((targets != IGNORED) * token_weights).flatten(), targets.flatten()
    return chunked_loss(
        hidden, weight, bias, lambda logits, rows: _narrowed(logits, targets[rows], scales[rows])
    )


@torch.no_grad()
def token_losses(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """In fp32 and the targets' shape; zero where one is ignored."""
    dtype, flat = compute_dtype(hidden), targets.flatten()
    hidden, weight, losses = hidden.flatten(0, -2), weight.to(dtype), flat.float()
    for rows in _chunks(hidden, weight):
        logits = F.linear(hidden[rows], weight, bias).float()
        losses[rows] = F.cross_entropy(logits, flat[rows], ignore_index=IGNORED, reduction="none")
        del logits
    return losses.view(targets.shape)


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
def _narrowed(logits: Tensor, targets: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    loss, grad = cross_entropy_and_gradient(logits, targets, scales)
    return loss, grad.to(logits.dtype)


def chunked_loss(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, of_chunk: ChunkLoss
) -> Tensor:
    return _ChunkedLoss.apply(hidden.flatten(0, -2), weight, bias, of_chunk)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Of a power of two, which divides the usual batches: one shape, so one compiled graph."""
    size = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS[hidden.device.type] // len(weight))
    size = 1 << size.bit_length() - 1
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


class _ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, of_chunk: ChunkLoss
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        grad_hidden, grad_weight, grad_bias = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32) if needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        # No loss scale reaches these products, so keep a chunk's sum inside fp16's range.
        headroom = 64.0 if dtype == torch.float16 else 1.0
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows in _chunks(hidden, weight):
            x = hidden[rows].to(dtype)
            loss, grad = of_chunk(F.linear(x, weight, bias), rows)
            total += loss
            if grad_bias is not None:
                grad_bias += grad.sum(dim=0, dtype=torch.float32)
            if grad_hidden is not None:
                grad_hidden[rows] = grad @ weight
            if grad_weight is not None and dtype == torch.float32:
                grad_weight.addmm_(grad.T, x)
            elif grad_weight is not None:
                grad_weight.add_(grad.T @ (x / headroom), alpha=headroom)
            del grad
        return total

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        del ctx.gradients  # scaled in place, so good for one backward pass
        return *(None if g is None else g.mul_(grad_total) for g in gradients), None
