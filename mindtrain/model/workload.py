"""What a model asks of the kernels."""

from dataclasses import replace
from typing import Any

import torch

from mindtrain.kernels.choice import Kernels, Workload, choose_kernels
from mindtrain.kernels.hardware import detect_hardware
from mindtrain.model.config import ModelConfig


def model_workload(config: ModelConfig, dtype: torch.dtype) -> Workload:
    return Workload(dtype, **_architecture(config))


def default_kernels(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> Kernels:
    """Triton's are left out, because nothing has checked that they run on this machine."""
    return _without_triton(device, dtype, **_architecture(config))


def _architecture(config: ModelConfig) -> dict[str, Any]:
    return {
        "head_width": config.head_width,
        "expert_sizes": (config.hidden_size, config.ffn_width) if config.use_moe else (),
        "has_rope": config.positions == "rope",
        "has_rms_norm": config.norm == "rms" or config.qk_norm,
    }


# So that a user can compile or export the model whole. torch 2.11 passes it only plain values.
@torch.compiler.assume_constant_result
def _without_triton(device: torch.device, dtype: torch.dtype, **architecture: Any) -> Kernels:
    hardware = replace(detect_hardware(device), has_triton=False)
    return choose_kernels(hardware, Workload(dtype, **architecture))
