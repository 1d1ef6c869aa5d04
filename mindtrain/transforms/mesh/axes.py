"""The mesh's axes, and how a parameter is divided along one."""

from collections.abc import Callable, Iterable
from itertools import accumulate
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mindtrain.kernels.axis import Axis
from mindtrain.model.layout import Box, Layout


class Axes(NamedTuple):
    context: Axis
    tensor: Axis
    expert: Axis

    def own_tokens(self, x: Tensor, dim: int) -> Tensor:
        return self.tensor.own(self.context.own(x, dim), dim)

    def all_tokens(self, x: Tensor, dim: int) -> Tensor:
        return self.context.gather(self.tensor.gather(x, dim), dim)


class Split(NamedTuple):
    axis: str
    dim: int
    sections: tuple[int, ...]  # the fused matrices along `dim`, of which a rank has a part each

    def layout(self, shape: torch.Size, rank: int, size: int) -> Layout:
        boxes, dim = [], self.dim
        for offset, section in zip(accumulate(self.sections, initial=0), self.sections):  # noqa: B905
            each = -(-section // size)
            start, stop = (min(section, each * r) for r in (rank, rank + 1))
            corner = tuple(offset + start if d == dim else 0 for d in range(len(shape)))
            boxes.append(Box(corner, (*shape[:dim], stop - start, *shape[dim + 1 :])))
        return Layout(shape, tuple(boxes))


def split_parameter(
    module: nn.Module, name: str, axes: Axes, axis: str, dim: int, sections: Iterable[int] = ()
) -> None:
    """Puts this rank's part in place of the parameter, if the module has it."""
    if (whole := getattr(module, name, None)) is None:
        return
    split, along = Split(axis, dim, tuple(sections) or (whole.shape[dim],)), getattr(axes, axis)
    shape = list(whole.shape)
    shape[dim] = sum(box.size[dim] for box in split.layout(whole.shape, along.rank, along.size)[1])
    part = nn.Parameter(torch.empty(shape, device="meta"), whole.requires_grad)
    vars(part).update(vars(whole), mindtrain_split=split)
    setattr(module, name, part)


def split_of(parameter: Tensor) -> Split | None:
    return getattr(parameter, "mindtrain_split", None)


def wrap_method(module: nn.Module, name: str, wrapper: Callable[..., Any], axes: Axes) -> None:
    """The wrapper finds `module.axes`, and the method that it replaces as `module.local_NAME`.

    All layers share one function, and not a closure each, or each block would be compiled anew.
    """
    methods = {f"local_{name}": getattr(module, name), name: MethodType(wrapper, module)}
    vars(module).update(methods, axes=axes)
