"""What the choice of kernels needs to know about a device, which may be a real or a planned one."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The web page lists the cards, and must not import torch.
    import torch


@dataclass(frozen=True)
class Hardware:
    device_type: str
    capability: tuple[int, int] = (0, 0)  # CUDA's compute capability
    memory: int = 0
    has_flash_attention: bool = True
    has_cudnn_attention: bool = True
    has_triton: bool = True
    failed: frozenset[tuple[str, str]] = frozenset()  # the (operation, kernel) pairs to avoid

    @property
    def is_cuda(self) -> bool:
        return self.device_type == "cuda"

    @property
    def has_fp8(self) -> bool:
        return self.is_at_least(8, 9)

    def is_at_least(self, major: int, minor: int = 0) -> bool:
        return self.is_cuda and self.capability >= (major, minor)


@cache
def detect_hardware(device: "torch.device") -> Hardware:
    import torch

    if device.type != "cuda":
        return Hardware(device.type)
    card = torch.cuda.get_device_properties(device)
    return Hardware(
        "cuda",
        capability=(card.major, card.minor),
        memory=card.total_memory,
        has_flash_attention=torch.backends.cuda.is_flash_attention_available(),
        # torch itself prefers cuDNN's attention only from this version on.
        has_cudnn_attention=(torch.backends.cudnn.version() or 0) >= 91501,
        has_triton=missing_for_triton() is None,
    )


def missing_for_triton() -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "triton"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return None if any(map(shutil.which, compilers)) else "a C compiler (gcc or clang)"
