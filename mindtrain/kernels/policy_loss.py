"""Sampled tokens' log-probabilities, and losses of them, a chunk of logits at a time."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from mindtrain.kernels.loss import HeadInputs, chunked_loss, scoring_chunks

_IMPOSSIBLE = -1e9  # It is finite, since the entropy multiplies it by a probability of zero.


class Distribution(NamedTuple):
    """What the sampler draws from. A trainer that scored any other would bias the gradient."""

    temperature: float
    vocabulary: int  # The tokenizer's. The model's may be padded.

    def log_probs(self, logits: Tensor) -> Tensor:
        """Returns [tokens, all the model's ids] in fp32."""
        if self.temperature != 1 or self.vocabulary < logits.shape[1]:
            logits = logits.float() / self.temperature
            logits[:, self.vocabulary :] = _IMPOSSIBLE
        return logits.log_softmax(dim=1, dtype=torch.float32)


@torch.no_grad()
def sampled_log_probs(inputs: HeadInputs, tokens: Tensor, distribution: Distribution) -> Tensor:
    """`inputs.hidden` has a row for each of the tokens."""
    result = tokens.float()
    for rows, logits in scoring_chunks(inputs):
        log_p = distribution.log_probs(logits())
        result[rows] = log_p.gather(1, tokens[rows, None])[:, 0]
    return result


def policy_loss(
    inputs: HeadInputs,
    tokens: Tensor,
    distribution: Distribution,
    loss_of: Callable[[Tensor, slice], Tensor],
    entropy_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the summed loss, less the weighted entropies, and the tokens' log-probabilities.

    `loss_of` takes those of a chunk, with its slice of the tokens, and returns their summed loss.
    """
    sampled = tokens.float()

    def of_chunk(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        log_p, wanted = distribution.log_probs(logits), tokens[rows, None]
        sampled[rows] = own = log_p.gather(1, wanted)[:, 0]
        with torch.enable_grad():
            loss = loss_of(own.requires_grad_(), rows)
        slopes = torch.autograd.grad(loss, own)[0][:, None]
        if entropy_weights is None:
            grad = log_p.exp_().mul_(-slopes)
        else:  # The entropy's gradient by a logit is -p (log p + entropy).
            p, weights = log_p.exp(), entropy_weights[rows, None]
            entropy = -log_p.mul_(p).sum(dim=1, keepdim=True)
            grad = p.mul_(weights * entropy - slopes).addcmul_(log_p, weights)
            loss = loss - (weights * entropy).sum()
        grad = grad.scatter_add_(1, wanted, slopes)
        grad = grad if distribution.temperature == 1 else grad.div_(distribution.temperature)
        return loss.detach(), grad.to(logits.dtype)

    return chunked_loss(inputs, of_chunk, may_pad=True), sampled
