"""One axis of a device mesh, as the code that computes across it sees it.

Each collective's backward pass is its exact adjoint. So when ranks end with the same loss, the
gradients of all ranks add up to that many times the loss's gradient, whatever lies in between.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Axis(ABC):
    size: int
    rank: int

    @abstractmethod
    def stack(self, x: Tensor) -> Tensor:
        """All-gather: returns [size, *x.shape], every rank's x."""

    @abstractmethod
    def sum_own(self, x: Tensor) -> Tensor:
        """Reduce-scatter: of x [size, ...], returns x[rank] summed over the ranks."""

    @abstractmethod
    def exchange(
        self, x: Tensor, sent: list[int] | None = None, received: list[int] | None = None
    ) -> Tensor:
        """All-to-all of x's rows: so many to and from each rank, or equally many."""

    @abstractmethod
    def row_counts(self, sent: Tensor, received: Tensor, rows: int) -> list[list[int]]:
        """Reads both from the device, to exchange so many `rows`."""

    def own(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part of what all ranks have."""
        return x.chunk(self.size, dim)[self.rank]

    def gather(self, x: Tensor, dim: int) -> Tensor:
        dim %= x.dim()
        return self.stack(x).movedim(0, dim).flatten(dim, dim + 1) if self.size > 1 else x

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        dim %= x.dim()
        return self.sum_own(x.unflatten(dim, (self.size, -1)).movedim(dim, 0))

    def sum(self, x: Tensor) -> Tensor:
        """For small tensors."""
        return self.stack(x).sum(dim=0) if self.size > 1 else x
