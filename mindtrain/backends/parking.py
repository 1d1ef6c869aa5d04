"""Keeping each block's input in host memory, from its forward pass until its backward pass."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mindtrain.backends.transfers import Transfer, Transfers


class Parked:
    def __init__(self, transfers: Transfers, on_host: Tensor) -> None:
        self._transfers, self._on_host = transfers, on_host
        self._arriving: Transfer | None = None

    def prefetch(self) -> None:
        self._arriving = self._arriving or self._transfers.upload([self._on_host])

    def fetch(self) -> Tensor:
        self._transfers.free_downloaded(to=self._on_host)
        arriving, self._arriving = self._arriving, None
        return (arriving or self._transfers.upload([self._on_host])).finish()[0]


class Parking:
    """Its buffers are reused, as pinning one takes far longer than filling it."""

    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers
        self._spare: dict[tuple[torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)
        self._latest: Callable[[], Parked | None] = lambda: None

    def park(self, tensor: Tensor) -> Parked:
        spare = self._spare[tensor.shape, tensor.dtype]
        if not spare:  # An objective's batches may have ever new shapes.
            for others in self._spare.values():
                self._release(others)
        on_host = spare.pop() if spare else self._transfers.host_buffer(tensor)
        self._transfers.download([tensor.detach()], [on_host])
        parked = Parked(self._transfers, on_host)
        weakref.finalize(parked, spare.append, on_host)
        return parked

    def _release(self, buffers: list[Tensor]) -> None:
        if buffers:
            self._transfers.wait()
            buffers.clear()

    def park_inputs_of(self, blocks: nn.ModuleList) -> None:
        """For blocks that are recomputed by torch's checkpoint, which saves their input."""
        for block in blocks:
            block.forward = self._parking_input(block.forward)

    def _parking_input(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(*inputs: Any, **options: Any) -> Any:
            stream = next(x for x in tree_leaves((inputs, options)) if isinstance(x, Tensor))
            own = id(stream.untyped_storage()), stream.shape  # The hooks must not keep it alive.

            def pack(tensor: Tensor) -> Any:
                if (id(tensor.untyped_storage()), tensor.shape) != own:
                    return tensor.detach()
                earlier, parked = self._latest, self.park(tensor)
                self._latest = weakref.ref(parked)
                return parked, earlier

            with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
                return forward(*inputs, **options)

        return call


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    parked, earlier = packed
    tensor = parked.fetch()
    if following := earlier():
        following.prefetch()
    return tensor
