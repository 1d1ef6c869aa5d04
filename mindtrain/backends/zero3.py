"""Two workarounds for the way that ZeRO-3 gathers and releases a block's weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_HOLDER = -1  # it stands in for the id of a module that uses a parameter


def checkpoint_segment(blocks: nn.ModuleList, function: Callable[..., Any], *inputs: Any) -> Any:
    """Recomputes several blocks at once.

    The segment runs again while its last block is in its backward pass. That block's forward hook
    would then release the weights that the backward pass has just gathered, so they are held.
    """

    def holding_gathered_weights(*inputs: Any) -> Any:
        users = [p.ds_active_sub_modules for p in blocks.parameters()]  # type: ignore[attr-defined]
        held = [(active, set(active)) for active in users if active]
        for active, _ in held:
            active.add(_HOLDER)
        try:
            return function(*inputs)
        finally:
            for active, before in held:
                active.remove(_HOLDER)
                active.update(before)

    return checkpoint(holding_gathered_weights, *inputs, use_reentrant=False, early_stop=False)


class WeightViews(torch.autograd.graph.saved_tensors_hooks):
    """Saves a view of a weight for the backward pass as its shape, strides and offset.

    ZeRO-3 frees a parameter by swapping out its data, so a saved view, such as a transpose, would
    keep the gathered weights alive. DeepSpeed's own cure replaces F.linear for the whole process,
    and misses compiled blocks and stacked experts.
    """

    def __init__(self, blocks: nn.ModuleList) -> None:
        super().__init__(self._pack, self._unpack)
        self._gathered: list[nn.Parameter] = []
        for block in blocks:
            block.register_forward_pre_hook(self._enter_block)

    def _enter_block(self, block: nn.Module, inputs: Any) -> None:
        self._gathered = list(block.parameters())

    def _pack(self, tensor: Tensor) -> Any:
        for parameter in self._gathered:
            offset = tensor.data_ptr() - parameter.data_ptr()
            if 0 <= offset < parameter.nbytes:
                return parameter, tensor.shape, tensor.stride(), offset // tensor.itemsize
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach()

    @staticmethod
    def _unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        parameter, shape, stride, offset = packed
        return parameter.data.as_strided(shape, stride, parameter.storage_offset() + offset)
