"""The loss head on a mesh, where a rank has a part of each row and a part of the vocabulary."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.constants import IGNORED
from mindtrain.kernels.axis import Axis
from mindtrain.kernels.fusion import fusable
from mindtrain.kernels.linear import compute_dtype
from mindtrain.kernels.loss import (
    HeadInputs,
    chunked_loss,
    chunks,
    cross_entropy_sum,
    token_losses,
)


@dataclass
class ShardedHeadInputs:
    """Stands in for HeadInputs.

    Cross-entropy works on the shards. A head that reads the tensors itself gets them whole.
    """

    local: HeadInputs  # `hidden` has this context rank's tokens, and `weight` this tensor rank's
    context: Axis
    tensor: Axis
    length: int  # of a whole row, without the padding that lets the ranks divide it
    vocabulary: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self._whole, name)

    def __getitem__(self, index: Any) -> Any:
        return self._whole[index]

    @cached_property
    def _whole(self) -> HeadInputs:
        def whole_table(table: Tensor | None) -> Tensor | None:
            if table is None or self.tensor.size == 1:
                return table
            padding = (0, 0) * (table.dim() - 1) + (0, self.most_rows - len(table))
            return self.tensor.gather(F.pad(table, padding), 0)[: self.vocabulary]

        hidden, weight, bias, kernels = self.local
        return HeadInputs(self.whole_rows(hidden), whole_table(weight), whole_table(bias), kernels)

    @property
    def most_rows(self) -> int:
        """Of the head's weight on a rank. The last may have fewer."""
        return -(-self.vocabulary // self.tensor.size)

    def whole_rows(self, x: Tensor) -> Tensor:
        return self.context.gather(x, 1)[:, : self.length]

    def own_tokens(self, values: Tensor, padding: int) -> Tensor:
        missing = self.local.hidden.shape[1] * self.context.size - self.length
        return self.context.own(F.pad(values, (0, missing), value=padding), 1)

    def own_columns(self, targets: Tensor) -> Tensor:
        """The flat targets as columns of this rank's logits. Other ranks' lie outside of them."""
        return targets.flatten() - self.tensor.rank * self.most_rows


@cross_entropy_sum.register
def _cross_entropy_sum(  # type: ignore[misc]
    inputs: ShardedHeadInputs, targets: Tensor, token_weights: Tensor | float = 1.0
) -> Tensor:
    if not torch.is_grad_enabled():
        return (_token_losses(inputs, targets) * token_weights).sum()
    scales = inputs.own_tokens((targets != IGNORED) * token_weights, 0)
    targets, local, tensor = inputs.own_tokens(targets, IGNORED), inputs.local, inputs.tensor
    if tensor.size == 1:
        return inputs.context.sum(cross_entropy_sum(local, targets, scales))
    columns, scales = inputs.own_columns(targets), scales.flatten()

    def of_chunk(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        own_log_sums, picked = _log_sums_and_picked(logits, columns[rows])
        log_sums = tensor.stack(own_log_sums).logsumexp(dim=0)
        loss = ((log_sums / tensor.size - picked) * scales[rows]).sum()
        return loss, _gradient(logits, log_sums, columns[rows], scales[rows])[0]

    # Each chunk is collective, so a rank with fewer columns must not take more tokens at a time.
    assert local.weight is not None
    chunk_logits = local.kernels.chunk_logits // inputs.most_rows * len(local.weight)
    local = local._replace(kernels=replace(local.kernels, chunk_logits=chunk_logits))
    return inputs.context.sum(tensor.sum(chunked_loss(local, of_chunk)))


@token_losses.register
@torch.no_grad()
def _token_losses(inputs: ShardedHeadInputs, targets: Tensor) -> Tensor:  # type: ignore[misc]
    targets = inputs.own_tokens(targets, IGNORED)
    hidden, weight, bias, kernels = inputs.local
    assert weight is not None
    hidden, columns = hidden.flatten(0, -2), inputs.own_columns(targets)
    weight = weight.to(compute_dtype(hidden))
    parts = [
        torch.stack(_log_sums_and_picked(F.linear(hidden[rows], weight, bias), columns[rows]))
        for rows in chunks(hidden, weight, kernels.scoring_chunk_logits)
    ]
    log_sums, picked = inputs.tensor.gather(torch.cat(parts, dim=1)[None], 0).unbind(dim=1)
    losses = (log_sums.logsumexp(dim=0) - picked.sum(dim=0)).view(targets.shape)
    return inputs.whole_rows(losses.masked_fill(targets == IGNORED, 0))


@fusable
def _log_sums_and_picked(logits: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """In fp32. A target on another rank picks zero."""
    own = columns.clamp(0, logits.shape[1] - 1)
    picked = logits.gather(1, own[:, None])[:, 0].float().masked_fill(own != columns, 0)
    largest = logits.amax(dim=1).float()
    return (logits - largest[:, None]).exp_().sum(dim=1).log() + largest, picked


@fusable
def _gradient(logits: Tensor, log_sums: Tensor, columns: Tensor, scales: Tensor) -> tuple[Tensor]:
    grad, columns = (logits - log_sums[:, None]).exp_(), columns[:, None]
    if torch.compiler.is_compiling():  # a comparison fuses, where a scatter would be a second pass
        grad = grad - (torch.arange(logits.shape[1], device=logits.device) == columns).float()
    else:
        own = columns.clamp(0, logits.shape[1] - 1)
        grad.scatter_add_(1, own, -(own == columns).float())
    return (grad.mul_(scales[:, None]).to(logits.dtype),)
