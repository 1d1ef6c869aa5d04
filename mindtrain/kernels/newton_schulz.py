"""Muon's iteration, which replaces each matrix by a nearly orthogonal one of AdamW's size."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mindtrain.kernels.choice import Kernels

_COEFFICIENTS, _EPS = (3.4445, -4.775, 2.0315), 1e-7  # torch's defaults


def orthogonalise(matrices: Sequence[Tensor], steps: int, in_bf16: bool, kernels: Kernels) -> None:
    """It works in place, and without `in_bf16` in fp32.

    Small matrices go together, since their products take less time to run than to launch.
    """
    by_shape = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, alike in by_shape.items():
        size = _batch_size(shape.numel(), kernels)
        iterate = _in_one_batch if size > 1 else _by_torch
        for start in range(0, len(alike), size):
            iterate(alike[start : start + size], steps, in_bf16)


def workspace_bytes(shapes: Sequence[tuple[int, int]], kernels: Kernels) -> int:
    """Returns the most that the iteration holds in fp32, for the planner."""

    def held(shape: tuple[int, int], count: int) -> int:
        elements = math.prod(shape)
        if (size := _batch_size(elements, kernels)) == 1:
            return 4 * elements
        return min(count, size) * (2 * elements + min(shape) ** 2)  # x before and after, a factor

    return 4 * max(held(shape, count) for shape, count in Counter(shapes).items())


def _batch_size(elements: int, kernels: Kernels) -> int:
    return max(1, kernels.muon_batch // elements) if kernels.muon == "batched" else 1


def _in_one_batch(matrices: list[Tensor], steps: int, in_bf16: bool) -> None:
    (rows, columns), (a, b, c) = matrices[0].shape, _COEFFICIENTS
    dtype = torch.bfloat16 if in_bf16 else torch.float32
    x = matrices[0].new_empty(len(matrices), rows, columns, dtype=dtype)
    torch._foreach_copy_(x.unbind(), matrices)
    x = x.mT if rows > columns else x  # The Gram matrix is then the smaller one.
    x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=_EPS)
    for _ in range(steps):
        factor = x @ x.mT
        factor = factor.baddbmm(factor, factor, beta=b, alpha=c)
        x = x.baddbmm(factor, x, beta=a)
    x, scale = x.mT.contiguous() if rows > columns else x, -0.2 * math.sqrt(max(rows, columns))
    # It is scaled in the wider of the two dtypes, so that it is rounded only once.
    torch._foreach_copy_(matrices, (x if in_bf16 else x.mul_(scale)).unbind())
    if in_bf16:
        torch._foreach_mul_(matrices, scale)


def _by_torch(matrices: Sequence[Tensor], steps: int, in_bf16: bool) -> None:
    """torch's Muon gets each as a weight, as its gradient and as its momentum.

    With a rate and a weight decay of 1, that replaces the matrix by its update.
    """
    muon = torch.optim.Muon(
        [{"params": matrices}],
        lr=1.0,
        weight_decay=1.0,
        momentum=0.0,
        nesterov=False,
        ns_steps=steps,
        adjust_lr_fn="match_rms_adamw",
    )
    for matrix in matrices:
        matrix.grad = muon.state[matrix]["momentum_buffer"] = matrix.detach()
    with nullcontext() if in_bf16 else _InFloat32():
        muon.step()
    muon.zero_grad()


class _InFloat32(TorchFunctionMode):
    """torch's iteration is always in bf16, which many CPUs and older cards only emulate."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            args[0].to(torch.float32, copy=True)
            if func is Tensor.bfloat16
            else func(*args, **kwargs or {})
        )
