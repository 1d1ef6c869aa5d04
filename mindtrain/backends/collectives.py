"""A mesh axis's collectives, as differentiable operators.

Behind operators of our own, they look alike to autograd, recomputation, the compiler and the
planner, which traces them on fake tensors with no process group.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mindtrain.kernels.axis import Axis

_groups: dict[str, Any] = {}  # by name, since an operator's arguments must be plain values
# torch 2.13 has renamed these two, and warns of the old names.
_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class GroupAxis(Axis):
    group: str = ""  # none in a plan

    @classmethod
    def over(cls, group: Any) -> "GroupAxis":
        _groups[group.group_name] = group
        return cls(group.size(), group.rank(), group.group_name)

    def stack(self, x: Tensor) -> Tensor:
        return _all_gather(x.contiguous(), self.size, self.group)

    def sum_own(self, x: Tensor) -> Tensor:
        return _reduce_scatter(x.contiguous(), self.size, self.group)

    def exchange(
        self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        even = [x.shape[0] // self.size] * self.size if sent is None else sent
        return _all_to_all(x.contiguous(), even, even if received is None else received, self.group)

    def row_counts(self, sent: Tensor, received: Tensor, rows: int) -> list[list[int]]:
        if not self.group:  # a plan has no values, and takes the rows to be spread evenly
            return [[(rows + rank) // self.size for rank in range(self.size)]] * 2
        sends, receives = torch.stack((sent, received)).tolist()
        # This way the compiler knows that as many rows come back as were sent.
        sends[self.rank] = receives[self.rank] = rows - (sum(sends) - sends[self.rank])
        return [sends, receives]


@torch.library.custom_op("mindtrain::all_gather", mutates_args=())
def _all_gather(x: Tensor, size: int, group: str) -> Tensor:
    result = _gathered(x, size, group)
    _gather_into(result.view(-1), x.reshape(-1), _groups[group])
    return result


@_all_gather.register_fake
def _gathered(x: Tensor, size: int, group: str) -> Tensor:
    return x.new_empty(size, *x.shape)


@torch.library.custom_op("mindtrain::reduce_scatter", mutates_args=())
def _reduce_scatter(x: Tensor, size: int, group: str) -> Tensor:
    result = _scattered(x, size, group)
    _scatter_into(result.view(-1), x.reshape(-1), group=_groups[group])
    return result


@_reduce_scatter.register_fake
def _scattered(x: Tensor, size: int, group: str) -> Tensor:
    return x.new_empty(x.shape[1:])


@torch.library.custom_op("mindtrain::all_to_all", mutates_args=())
def _all_to_all(x: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    result = _exchanged(x, sent, received, group)
    dist.all_to_all_single(result, x.contiguous(), received, sent, _groups[group])
    return result


@_all_to_all.register_fake
def _exchanged(x: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    return x.new_empty(sum(received), *x.shape[1:])


def _save_arguments(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.arguments = inputs[1:]


def _all_gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _reduce_scatter(grad.contiguous(), *ctx.arguments), None, None


def _reduce_scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _all_gather(grad.contiguous(), *ctx.arguments), None, None


def _all_to_all_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    sent, received, group = ctx.arguments
    return _all_to_all(grad.contiguous(), received, sent, group), None, None, None


_all_gather.register_autograd(_all_gather_backward, setup_context=_save_arguments)
_reduce_scatter.register_autograd(_reduce_scatter_backward, setup_context=_save_arguments)
_all_to_all.register_autograd(_all_to_all_backward, setup_context=_save_arguments)
