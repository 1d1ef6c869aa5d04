"""What the launcher, if there is one, says of this process. Imports no torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mindtrain.backends.schedulers import STARTED_BY

FIRST_PARENT = os.getppid()  # taken early, as the launcher may die while torch is imported
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    launcher: str  # torchrun, deepspeed, srun, mpirun, or none

    @classmethod
    def detect(cls) -> "Launch":
        env = os.environ
        size = int(env.get("WORLD_SIZE", 1)) if "RANK" in env else 1
        marks = {"torchrun": "TORCHELASTIC_RUN_ID", "deepspeed": "CROSS_SIZE"}
        marked = (launcher for launcher, variable in marks.items() if variable in env)
        return cls(
            rank=int(env.get("RANK", 0)),
            size=size,
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or size),
            launcher=next(marked, env.get(STARTED_BY, "")),
        )

    @property
    def by_deepspeed(self) -> bool:
        return self.launcher == "deepspeed"

    @property
    def by_scheduler(self) -> bool:
        return self.launcher in ("srun", "mpirun")

    @property
    def program(self) -> str:
        """How to start mindtrain this way again."""
        if self.size == 1:
            return "mindtrain"
        if self.by_scheduler:
            return f"{self.launcher} -n {self.size} mindtrain"
        if self.local_size < self.size:
            return "(on each node, under the same launcher) mindtrain"
        if self.by_deepspeed:
            return f"deepspeed --num_gpus {self.size} --module mindtrain"
        return f"torchrun --nproc_per_node {self.size} -m mindtrain"


@contextmanager
def expandable_segments() -> Iterator[None]:
    """This lessens fragmentation in CUDA's allocator. Enter it before torch is imported."""
    with restoring_variables(*ALLOCATOR_VARIABLES):
        prefer_expandable_segments()
        yield


def prefer_expandable_segments() -> None:
    if sys.platform == "linux" and not any(name in os.environ for name in ALLOCATOR_VARIABLES):
        os.environ[ALLOCATOR_VARIABLES[0]] = "expandable_segments:True"


@contextmanager
def restoring_variables(*names: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
