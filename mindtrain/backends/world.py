"""The processes that train together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from mindtrain.errors import MindtrainError
from mindtrain.kernels.hardware import Hardware, detect_hardware

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Its collectives run between hosts: they never wait for a device, and never time out."""

    device: torch.device
    rank: int = 0
    size: int = 1
    node_size: int = 1
    hosts: Any = None  # a gloo group; None for a process that is alone
    hardware: Hardware = None  # type: ignore[assignment]  # by default, the device's own
    row_ranks: int = 1  # on a mesh, so many neighbours get the same rows and the same results

    def __post_init__(self) -> None:
        object.__setattr__(self, "hardware", self.hardware or detect_hardware(self.device))

    @property
    def data_rank(self) -> int:
        return self.rank // self.row_ranks

    @property
    def data_size(self) -> int:
        """Among how many the rows of a batch are divided."""
        return max(1, self.size // self.row_ranks)

    def data_sum(self, values: Tensor) -> Tensor:
        """Sums what was computed from rows, so that each row counts once."""
        return self.sum(torch.zeros_like(values) if self.rank % self.row_ranks else values)

    def data_gather(self, value: T) -> list[T]:
        return self.gather(value)[:: self.row_ranks]

    def data_counts(self, counts: Mapping[str, int]) -> dict[str, int]:
        return self.sum_counts(dict.fromkeys(counts, 0) if self.rank % self.row_ranks else counts)

    def sum(self, values: Tensor) -> Tensor:
        if self.hosts is not None:
            values = values.clone()
            dist.all_reduce(values, group=self.hosts)
        return values

    def sum_counts(self, counts: Mapping[str, int]) -> dict[str, int]:
        totals = self.sum(torch.tensor(list(counts.values())))
        return dict(zip(counts, totals.numpy().tolist(), strict=True))

    def any(self, flag: bool) -> bool:
        return self.sum_counts({"ranks": int(flag)})["ranks"] > 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        values = [value] * self.size
        if self.hosts is not None:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def barrier(self) -> None:
        self.sum(torch.zeros(1))

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0. The others wait for its result, or raise its error too."""
        result: Any = None
        if self.rank == 0:
            try:
                result = work()
            except MindtrainError as error:
                result = error
        shared = self.gather(result)[0]
        if isinstance(shared, MindtrainError):
            shared.on_every_rank = True
            raise shared
        return shared

    def first_rank_first(self, work: Callable[[], T]) -> T:
        """For work with a cache: the first rank fills it while the others wait."""
        results: list[T] = []
        self.on_first_rank(lambda: results.append(work()))
        return results[0] if results else work()
