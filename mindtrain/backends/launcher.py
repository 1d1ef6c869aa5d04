"""What the launcher, if there is one, says of this process. Imports no torch."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    by_deepspeed: bool

    @classmethod
    def detect(cls) -> "Launch":
        env = os.environ
        size = int(env.get("WORLD_SIZE", 1)) if "RANK" in env else 1
        return cls(
            rank=int(env.get("RANK", 0)),
            size=size,
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_size=int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or size),
            by_deepspeed="CROSS_SIZE" in env and "TORCHELASTIC_RUN_ID" not in env,
        )

    @property
    def program(self) -> str:
        """How to start mindtrain this way again."""
        if self.size == 1:
            return "mindtrain"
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
