"""A copy of a rank's state in host memory, from which it is written while training goes on."""

import mmap
import sys
from collections.abc import Container, Iterable
from contextlib import suppress

import torch
from torch import Tensor

from mindtrain.checkpoint.tensors import saved_dtype
from mindtrain.model.layout import Box, Piece

_SMALLEST_MAPPED = 2**14  # elements
_PORTABLE = 1  # cudaHostRegisterPortable


class Snapshot:
    """Its buffers are kept for the next save, as faulting them in takes longer than the copy."""

    def __init__(self, unchanging: Container[str] = ()) -> None:
        """The pieces with these keys need no copy."""
        self._unchanging = unchanging
        self.pieces: list[tuple[str, Piece]] = []
        self._buffers: dict[tuple[str, Box], Tensor] = {}
        self._pinned: list[int] = []

    def take(self, state: Iterable[tuple[str, Piece]]) -> bool:
        """Returns whether the host had the memory. Either way it goes through the whole state."""
        self.pieces, is_complete = [], True
        for key, piece in state:
            if key in self._unchanging:
                self.pieces.append((key, piece))
                continue
            try:
                if (place := (key, piece.box)) not in self._buffers:
                    self._buffers[place] = self._allocate(piece.values)
            except OSError:
                is_complete = False
            else:
                copy = self._buffers[place].copy_(piece.values.detach())
                self.pieces.append((key, piece._replace(values=copy)))
        return is_complete

    def release(self) -> None:
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())
        self.pieces, self._buffers = [], {}

    def _allocate(self, like: Tensor) -> Tensor:
        """Pages of its own can be pinned as they are, and go back to the system when freed."""
        dtype = saved_dtype(like)
        if like.numel() < _SMALLEST_MAPPED:
            return torch.empty(like.shape, dtype=dtype)
        pages = mmap.mmap(-1, dtype.itemsize * like.numel(), access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
        buffer = torch.frombuffer(pages, dtype=dtype).view(like.shape)
        if like.is_cuda:
            self._pin(buffer, like.device)
        return buffer

    def _pin(self, buffer: Tensor, device: torch.device) -> None:
        """torch's own pinned memory would round each size up to a power of two."""
        address = buffer.data_ptr()
        if int(torch.cuda.cudart().cudaHostRegister(address, buffer.nbytes, _PORTABLE)) == 0:
            self._pinned.append(address)
        else:  # The copy is only slower. CUDA reports the error again at the next launch.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
