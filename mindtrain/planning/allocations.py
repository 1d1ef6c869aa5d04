"""A record of each storage's birth and death, and of the arithmetic, as operators run."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindtrain.model.cpu_attention import workspace_bytes
from mindtrain.model.ops import ATTENTION, MATRIX_PRODUCTS, op_name

_ATTENTION_BACKWARD = "attention_gradients"
# Inductor calls these as they are, so their inputs and outputs exist in a compiled block too.
_NEVER_FUSED = {*MATRIX_PRODUCTS, *ATTENTION, _ATTENTION_BACKWARD}


@dataclass
class Allocation:
    size: int
    in_head: bool
    fusable: bool  # only ever between pointwise operators of a block


class AllocationLog(TorchDispatchMode):
    def __init__(self, device_type: str, tied_shape: torch.Size) -> None:
        super().__init__()
        self._device_type, self._tied_shape = device_type, tied_shape
        # An allocation with +1 or -1, or the count of parameters that just got their gradient.
        self.events: list[tuple[Allocation, int] | int] = []
        self.flops = 0.0
        self.in_head = self.may_fuse = False
        self._live: dict[int, Allocation | None] = {}

    def ignore(self, tensor: Tensor) -> None:
        self._live[id(tensor.untyped_storage())] = None

    def materialise(self, tensor: Tensor) -> None:
        if allocation := self._live.get(id(tensor.untyped_storage())):
            allocation.fusable = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(op)
        if name == "add" and args[0].shape == self._tied_shape and not torch.is_grad_enabled():
            return args[0]  # unwatched, autograd adds a tied weight's two gradients in place
        result = op(*args, **kwargs or {})
        outputs = [t for t in tree_leaves(result) if isinstance(t, Tensor)]
        for tensor in outputs:
            self._note(tensor)
        if size := self._workspace(op, args, outputs):
            workspace = Allocation(size, self.in_head, self.may_fuse and name not in _NEVER_FUSED)
            self.events += [(workspace, 1), (workspace, -1)]
        if name in _NEVER_FUSED:
            self.flops += _flops(name, args)
            for tensor in (*outputs, *(arg for arg in args if isinstance(arg, Tensor))):
                self.materialise(tensor)
        return result

    def _workspace(self, op: Any, args: Any, outputs: list[Tensor]) -> int:
        """What an operator allocates and frees out of sight."""
        on_cpu = self._device_type == "cpu"
        if op_name(op) == _ATTENTION_BACKWARD:
            # Flash attention has the queries' gradient in fp32, and the others for every head.
            return workspace_bytes(*args[1:3]) if on_cpu else 8 * args[1].numel()
        if on_cpu and torch.Tag.pointwise in op.tags:  # CUDA promotes without a copy
            inputs = (a for a in args if isinstance(a, Tensor) and a.itemsize < outputs[0].itemsize)
            return sum(tensor.numel() for tensor in inputs) * outputs[0].itemsize
        return 0

    def _note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            allocation = Allocation(storage.nbytes(), self.in_head, self.may_fuse)
            self._live[id(storage)] = allocation
            self.events.append((allocation, 1))
            weakref.finalize(storage, self._release, id(storage), allocation)

    def _release(self, key: int, allocation: Allocation) -> None:
        del self._live[key]
        self.events.append((allocation, -1))


def _flops(name: str, args: Any) -> float:
    if name in MATRIX_PRODUCTS:
        first, second = args[MATRIX_PRODUCTS[name] :][:2]
        return 2 * first.numel() * second.shape[-1]
    # Two products forward and five backward, each halved by the causal mask.
    return (5 if name == _ATTENTION_BACKWARD else 2) * args[0].numel() * args[0].shape[2]
