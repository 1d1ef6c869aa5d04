"""Cross-entropy straight from hidden states, without ever holding all the logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.data.batch import IGNORED
from mindtrain.model.autocast import compute_dtype
from mindtrain.model.fusion import fusable
from mindtrain.model.gpt import Head

# A CPU wants chunks that stay in its cache; a GPU wants few, large launches.
CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**26, "mps": 2**24}
# With fewer tokens, adding up the weight's gradient would cost more than the products.
MIN_CHUNK_TOKENS = 256


def loss_head(targets: Tensor) -> Head:
    """For GPT.forward: gives `loss`, summed over these targets."""
    return lambda hidden, weight, bias: {"loss": cross_entropy_sum(hidden, weight, bias, targets)}


def cross_entropy_sum(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
) -> Tensor:
    """The fp32 sum of the targets' losses. hidden: [..., width]; weight: [vocabulary, width]."""
    return _ChunkedCrossEntropy.apply(
        hidden.flatten(0, -2), weight, bias, targets.flatten(), torch.is_grad_enabled()
    )


def chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    """Of a power of two, which divides the usual batches: one shape, so one compiled graph."""
    size = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS[hidden.device.type] // len(weight))
    size = 1 << size.bit_length() - 1
    return [slice(start, start + size) for start in range(0, len(hidden), size)]


def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORED, reduction="none")


@fusable
def _loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    counted, wanted = (targets != IGNORED)[:, None], targets.clamp(min=0)[:, None]
    log_p = logits.log_softmax(dim=-1, dtype=torch.float32)
    loss = -(log_p.gather(1, wanted) * counted).sum()
    if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would be a second pass
        grad = log_p.exp() - (torch.arange(logits.shape[1], device=logits.device) == wanted).float()
    else:
        grad = log_p.exp_().scatter_add_(1, wanted, -counted.float())
    return loss, grad.mul_(counted).to(logits.dtype)


class _ChunkedCrossEntropy(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, train: bool
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        grad_hidden, grad_weight, grad_bias = ctx.gradients = [
            torch.zeros_like(tensor, dtype=torch.float32)
            if train and needed and tensor is not None
            else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        # No loss scale reaches these products, so keep a chunk's sum inside fp16's range.
        headroom = 64.0 if dtype == torch.float16 else 1.0
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows in chunks(hidden, weight):
            x = hidden[rows].to(dtype)
            if not train:
                total += token_losses(F.linear(x, weight, bias), targets[rows]).sum()
                continue
            loss, grad = _loss_and_gradient(F.linear(x, weight, bias), targets[rows])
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
        return *(None if g is None else g.mul_(grad_total) for g in gradients), None, None
