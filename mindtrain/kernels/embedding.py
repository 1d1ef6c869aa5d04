"""Looking up rows of a table, which may be stored in bf16 or quantized."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mindtrain.kernels.choice import REFERENCES, Kernels
from mindtrain.kernels.quantized import Quantized
from mindtrain.kernels.stored import expanded
from mindtrain.kernels.sums import add_rounded, gradient_of


def lookup(ids: Tensor, table: Tensor | Quantized, kernels: Kernels | None) -> Tensor:
    """F.embedding, in the residual stream's dtype."""
    kernels = kernels or REFERENCES
    if isinstance(table, Quantized):
        return expanded(table[ids], kernels.stream_dtype or torch.float32, kernels)
    dtype = kernels.stream_dtype or table.dtype
    if table.dtype == torch.bfloat16 and kernels.sums_lookups:
        return _LookupOnCPU.apply(ids, table, dtype)
    return F.embedding(ids, table).to(dtype)


class _LookupOnCPU(torch.autograd.Function):
    """Sums a row's gradients in fp32. A CPU's own kernel would lose a frequent token's in bf16."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.ids, ctx.table = ids, table
        return F.embedding(ids, table).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, None]:
        def add(total: Tensor, key: int | None) -> None:
            _add_to_rows(total, ctx.ids, grad, key)

        return None, gradient_of(ctx.table, torch.zeros_like, add), None


@torch.library.custom_op("mindtrain::add_to_rows", mutates_args=["total"])
def _add_to_rows(total: Tensor, ids: Tensor, grad: Tensor, key: int | None) -> None:
    """It is an operator because its sizes depend on values, which the planner does not have."""
    rows, places = ids.flatten().unique(return_inverse=True)
    sums = torch.zeros(len(rows), total.shape[1]).index_add_(0, places, grad.flatten(0, -2).float())
    own = total[rows]
    if key is None:
        own.copy_(sums)
    else:
        add_rounded(own, sums, key, REFERENCES)
    total[rows] = own
