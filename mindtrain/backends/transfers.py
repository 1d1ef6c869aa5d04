"""Copies between a device and its host, which on CUDA overlap with the computation.

One stream takes them all, in order, so a host buffer can be reused at once. The device's tensors
belong to the computing stream, and are kept until that stream has been told to wait for their copy.
The host itself never waits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from mindtrain.backends.host_memory import pinned_empty


class Transfer:
    def __init__(self, on_device: Sequence[Tensor], done: torch.cuda.Event | None) -> None:
        self._on_device, self._done = on_device, done

    def finish(self) -> Sequence[Tensor]:
        """Returns the device's tensors, which the computation may then use or free."""
        if self._done is not None:
            self._done.wait()
            self._done = None
        return self._on_device

    def __del__(self) -> None:
        self.finish()


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._leaving: Transfer | None = None

    def host_buffer(self, like: Tensor) -> Tensor:
        if self._stream is None:
            return torch.empty(like.shape, dtype=like.dtype)
        return pinned_empty(like.shape, like.dtype)

    def upload(self, on_host: Sequence[Tensor]) -> Transfer:
        on_device = [torch.empty_like(tensor, device=self.device) for tensor in on_host]
        return Transfer(on_device, self._copy(on_device, on_host))

    def download(self, on_device: Sequence[Tensor], on_host: Sequence[Tensor]) -> None:
        """It frees the tensors of the download before it."""
        self._leaving = None
        self._leaving = Transfer(on_device, self._copy(on_host, on_device))
        self._destination = on_host[0]

    def free_downloaded(self, to: Tensor | None = None) -> None:
        """Frees the tensors of the last download, or only if it went `to` that buffer."""
        if self._leaving and (to is None or to is self._destination):
            self._leaving = None

    def wait(self) -> None:
        """Makes the host's buffers safe to read."""
        self._leaving = None
        if self._stream is not None:
            self._stream.synchronize()

    @torch.no_grad()
    def _copy(
        self, targets: Sequence[Tensor], sources: Sequence[Tensor]
    ) -> torch.cuda.Event | None:
        if self._stream is None:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()
