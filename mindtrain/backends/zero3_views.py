"""Letting ZeRO-3 really free a block's weights after its forward pass.

It frees a parameter by swapping out its data, so a view that autograd has saved, such as a
transpose, keeps the gathered weights alive. DeepSpeed's cure replaces F.linear for the whole
process, and misses compiled blocks and stacked experts. Here such a view is saved as a recipe.
"""

from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.model.gpt import GPT


class WeightViews(torch.autograd.graph.saved_tensors_hooks):
    def __init__(self, model: GPT) -> None:
        super().__init__(self._pack, self._unpack)
        self._gathered: list[nn.Parameter] = []
        for block in model.blocks:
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
