"""Which tensors are alive when, as operators run, and which of them the compiler fuses away."""

import bisect
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mindtrain.constants import MAX_SEQUENCES
from mindtrain.kernels import cpu_attention, head_gradient, stored
from mindtrain.kernels.hardware import Hardware
from mindtrain.kernels.ops import (
    ATTENTION,
    ATTENTION_BACKWARD,
    MATRIX_PRODUCTS,
    op_name,
    product_width,
)

# Inductor calls these as they are, so their inputs and outputs exist in a compiled block too.
_NEVER_FUSED = {
    *MATRIX_PRODUCTS,
    *ATTENTION,
    *ATTENTION_BACKWARD,
    "add_in_tiles",
    "expand_quantized",
}


@dataclass(eq=False)
class Allocation:
    """`born` and `died` count the operators that had run when it was allocated and freed."""

    size: int
    in_head: bool
    fusable: bool  # only ever between pointwise operators of a compiled function
    born: int
    died: float = math.inf
    sources: list["Allocation"] = field(default_factory=list)  # what it was computed from


class AllocationLog(TorchDispatchMode):
    def __init__(
        self,
        hardware: Hardware,
        tied_shape: torch.Size,
        row_length: int,
        deterministic: bool,
        is_packed: bool,
        document_length: int,
    ) -> None:
        super().__init__()
        self._hardware, self._tied_shape = hardware, tied_shape
        self._row_length, self._deterministic, self._is_packed = (
            row_length,
            deterministic,
            is_packed,
        )
        self._document_length = max(document_length, row_length // MAX_SEQUENCES)  # a row's limit
        self.allocations: list[Allocation] = []
        self.unfused_times: list[int] = []
        self.gradients: list[tuple[int, int]] = []  # when a parameter got its own, and its size
        self.flops = 0.0
        self.in_head = self.may_fuse = False
        self._time = 0
        self._widened_fp16: list[Allocation] | None = None  # the last operator's result, if so
        self._live: dict[int, Allocation | None] = {}

    def ignore(self, tensor: Tensor) -> None:
        self._live[id(tensor.untyped_storage())] = None

    def materialise(self, tensor: Tensor) -> None:
        if allocation := self._allocation_of(tensor):
            allocation.fusable = False

    def finish_gradient(self, size: int) -> None:
        self._time += 1
        self.gradients.append((self._time, size))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_name(op)
        if name == "add" and args[0].shape == self._tied_shape and not torch.is_grad_enabled():
            return args[0]  # outside a trace, autograd adds a tied weight's two gradients in place
        self._time += 1
        if op is torch.ops.aten.addmm.dtype_out:  # torch 2.11 cannot run it on fake tensors
            result = kwargs["out"]
        else:
            result = op(*args, **kwargs or {})
        inputs, outputs = (
            [t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in (args, result)
        )
        sources = [a for tensor in inputs if (a := self._allocation_of(tensor))]
        for tensor in outputs:
            self._note(tensor, sources)
        is_fused = self.may_fuse and name not in _NEVER_FUSED
        if size := self._workspace(op, args, inputs, outputs):
            now = self._time
            self.allocations.append(Allocation(size, self.in_head, is_fused, born=now, died=now))
        if name == "bernoulli_" and self._hardware.is_cuda and sources:
            sources[0].size = args[0].numel()  # CUDA's dropout keeps a mask of bytes
        if name == "_log_softmax" and self._hardware.is_cuda and sources == self._widened_fp16:
            sources[0].size = 0  # CUDA's softmax reads fp16 as it is, but not bf16
        is_widening = name == "_to_copy" and inputs[0].dtype == torch.float16
        self._widened_fp16 = self.allocations[-1:] if is_widening else None
        if name in _NEVER_FUSED:
            self.flops += self._flops(name, args, inputs)
            self.unfused_times.append(self._time)
            for tensor in (*outputs, *inputs):
                self.materialise(tensor)
        return result

    def _workspace(self, op: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
        """Returns what an operator allocates and frees internally, which a trace cannot see."""
        on_cpu = self._hardware.device_type == "cpu"
        if op_name(op) == "stored_mm":
            return stored.workspace_bytes(*args)
        if op_name(op) == "add_in_tiles":
            return head_gradient.workspace_bytes(*args)
        if op_name(op) in ATTENTION_BACKWARD:
            if on_cpu and op.namespace == "aten":  # a user's model; only our own kernel needs much
                return 0
            q, k = inputs[1:3]
            if q.dim() == 3 and not self._is_packed:  # whole rows, with a sliding window
                q = q.unflatten(0, (-1, self._row_length)).transpose(1, 2)
            return attention_workspace(
                q, k, self._hardware, self._deterministic, self._document_length
            )
        if on_cpu and torch.Tag.pointwise in op.tags:  # CUDA promotes without a copy
            narrower = (x for x in inputs if x.itemsize < outputs[0].itemsize)
            return sum(tensor.numel() for tensor in narrower) * outputs[0].itemsize
        return 0

    def _flops(self, name: str, args: Any, inputs: list[Tensor]) -> float:
        if name in MATRIX_PRODUCTS:
            return 2 * args[MATRIX_PRODUCTS[name]].numel() * product_width(name, args)
        if name == "add_in_tiles":
            return 2 * args[0].numel() * len(args[2])
        if name == "expand_quantized":
            return 0
        # Two products forward and five backward, each halved by the causal mask.
        keys = inputs[2].shape[2] if inputs[2].dim() == 4 else self._row_length
        return (5 if name in ATTENTION_BACKWARD else 2) * inputs[0].numel() * keys

    def _allocation_of(self, tensor: Tensor) -> Allocation | None:
        return self._live.get(id(tensor.untyped_storage()))

    def _note(self, tensor: Tensor, sources: list[Allocation]) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._live:
            allocation = Allocation(storage.nbytes(), self.in_head, self.may_fuse, self._time)
            allocation.sources = sources
            self._live[id(storage)] = allocation
            self.allocations.append(allocation)
            weakref.finalize(storage, self._release, id(storage), allocation)

    def _release(self, key: int, allocation: Allocation) -> None:
        del self._live[key]
        allocation.died = self._time


def after_fusing(allocations: Sequence[Allocation], unfused_times: list[int]) -> list[Allocation]:
    """Returns the allocations that a compiled graph still makes. Some then live longer.

    A tensor between pointwise operators is not stored: it is computed again from its sources
    wherever it is needed. If those are gone by then, the compiler keeps the smallest set of
    tensors that it can be computed from, which may be the tensor itself.
    """
    stored = {allocation for allocation in allocations if not allocation.fusable}

    def kernel_at(time: float) -> int:  # between two unfused operators, all runs as one kernel
        return bisect.bisect_right(unfused_times, time)

    def to_keep(tensor: Allocation, until: int, known: dict[Allocation, set]) -> set[Allocation]:
        if tensor in stored:
            return {tensor} if kernel_at(tensor.died) < until else set()
        if tensor not in known:
            sources = {s for source in tensor.sources for s in to_keep(source, until, known)}
            known[tensor] = sources if sum(s.size for s in sources) < tensor.size else {tensor}
        return known[tensor]

    for allocation in allocations:
        until = allocation.died
        if allocation.fusable and kernel_at(allocation.born) < kernel_at(until):
            for kept in to_keep(allocation, kernel_at(until), {}):
                stored.add(kept)
                kept.died = max(kept.died, until)
    return [allocation for allocation in allocations if allocation in stored]


MIB = 2**20
# Variable-length flash attention pads every document by this many tokens in its backward pass.
_FLASH_PADDING = 128
_MOST_MULTIPROCESSORS = 148
_WIDEST_FLASH_HEAD = 192  # with packing's features; wider ones run in the efficient kernel


def cublas_workspace(hardware: Hardware) -> int:
    """torch keeps one for each thread, and both passes run in the same."""
    if not hardware.is_cuda:
        return 0
    return 32 * MIB if hardware.is_at_least(9) else 8 * MIB + 2**17


def attention_workspace(
    q: Tensor, k: Tensor, hardware: Hardware, deterministic: bool, document: int
) -> int:
    """In the backward pass. q: [rows, heads, length, width], or [tokens, heads, width]."""
    if hardware.device_type == "cpu":
        return cpu_attention.workspace_bytes(q, k)
    # The queries' gradient in fp32, and with grouped queries, the other two for every head.
    accumulator, is_packed = 4 * q.numel(), q.dim() == 3
    if is_packed:
        accumulator += accumulator * _FLASH_PADDING // document
    if deterministic and q.itemsize == 2:  # then a copy for each group of multiprocessors
        sequences = max(1, len(q) // document) if is_packed else len(q)
        accumulator *= -(-_MOST_MULTIPROCESSORS // (sequences * q.shape[1]))
    if q.itemsize == 2 and q.shape[-1] > _WIDEST_FLASH_HEAD:  # the other two in fp32 as well
        accumulator += 8 * k.numel()
    return accumulator + (2 * q.nbytes if k.numel() < q.numel() else 0)
