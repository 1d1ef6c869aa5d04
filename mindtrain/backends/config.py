"""How a step is executed. These settings change memory and time, not the recipe."""

from dataclasses import dataclass
from typing import Literal

from mindtrain.fields import check_fields, setting


@dataclass(frozen=True)
class BackendConfig:
    name: Literal["auto", "single"] = setting("auto", "what runs the training")
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto: the first of these present")
    precision: Literal["fp32", "bf16", "fp16"] = setting("fp32", "of the matrix products")
    force_precision: bool = setting(False, "keep bf16 or fp16 where it is emulated, and so slow")
    tf32: bool = setting(False, "TensorFloat-32 for fp32 matrix products on CUDA")
    compile: bool = setting(False, "compile each block")
    grad_checkpointing: Literal["none", "block"] = setting(
        "none", "what the backward pass recomputes instead of keeping"
    )

    def __post_init__(self) -> None:
        check_fields(self, "backend")
