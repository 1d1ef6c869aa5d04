"""The router's products, in full fp32 whatever the run's precision: rounding changes its choice."""

from typing import Any

import torch
from torch import Tensor

from mindtrain.kernels.choice import Kernels


def fp32_matmul(a: Tensor, b: Tensor, kernels: Kernels) -> Tensor:
    """Multiplies two matrices, or two equally long batches of them."""
    with torch.autocast(a.device.type, enabled=False):
        a, b = a.float(), b.float()
        return _without_tf32(a, b) if kernels.router == "without_tf32" else a @ b


# TF32 is a switch for the whole process. Inside an operator it can be off for one product, in
# the backward pass and in a compiled graph too.
@torch.library.custom_op("mindtrain::fp32_matmul", mutates_args=())
def _without_tf32(a: Tensor, b: Tensor) -> Tensor:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        return a @ b
    finally:
        torch.set_float32_matmul_precision(before)


@_without_tf32.register_fake
def _result_shape(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (a_needs_grad, b_needs_grad) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        _without_tf32(grad, b.mT) if a_needs_grad else None,
        _without_tf32(a.mT, grad) if b_needs_grad else None,
    )


_without_tf32.register_autograd(_backward, setup_context=_save_inputs)
