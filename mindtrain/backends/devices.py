"""The kind of device: choosing it, and what it can do."""

import dataclasses
import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from mindtrain.backends import nvidia
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.launcher import Launch
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.kernels.hardware import Hardware, detect_hardware, missing_for_triton

# Of the activations. In fp8, only the inputs of the blocks' products are narrower.
DTYPES = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
}
_FAST_CPU_FEATURES = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16"),
}


def choose_device(name: str, launch: Launch | None = None) -> torch.device:
    """A card also becomes the current one."""
    device = find_device(name, launch)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def find_device(name: str, launch: Launch | None = None) -> torch.device:
    ranks, local_rank = (launch.local_size, launch.local_rank) if launch else (1, 0)
    together = launch is not None and launch.size > 1
    present = {
        "cuda": nvidia.count_cards(),
        "mps": int(torch.backends.mps.is_available() and not together),
        "cpu": 1,
    }
    if launch and launch.by_scheduler and present["cuda"] == 1:  # each task sees only its own
        ranks, local_rank = 1, 0
    wants_card = name.partition(":")[0] in ("auto", "cuda")
    if name == "auto":
        name = next(kind for kind, count in present.items() if count)
    kind, _, number = name.partition(":")
    if kind not in present or not (number or "0").isdecimal():
        raise ConfigError(f"--device must be auto, cuda, cuda:N, mps or cpu, not {name!r}.")
    # Each rank looks at all of its node's cards, so that they stop together.
    used = [int(number)] if number else range(ranks)
    if wants_card and (obstacle := nvidia.find_obstacle(used)):
        if local_rank:  # the first rank reports it, and the launcher ends all when one exits
            time.sleep(30)
        raise ConfigError(f"{obstacle.message}\n{nvidia.GOING_ON}")
    if kind == "cuda" and ranks > 1 and (number or ranks > present[kind]):
        raise ConfigError(
            f"Each of this node's {ranks} ranks needs a GPU of its own, and there are "
            f"{present[kind]}. Leave out --device, and choose GPUs by CUDA_VISIBLE_DEVICES "
            "(with the deepspeed launcher, in place of --num_gpus)."
        )
    index = int(number or (local_rank if kind == "cuda" else 0))
    if index >= present[kind]:
        raise ConfigError(
            f"There is no device {name}: torch {torch.__version__} sees {present[kind]} of that "
            "kind. Leave out --device to use the best one present."
        )
    return torch.device(kind, index) if kind == "cuda" else torch.device(kind)


def card_if_shared(device: torch.device, launch: Launch) -> str:
    """The UUID of a task's only card: nothing else shows whether its neighbours see the same."""
    if device.type == "cuda" and launch.by_scheduler and torch.cuda.device_count() == 1:
        return str(torch.cuda.get_device_properties(device).uuid)
    return ""


def card_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({card_name(device)})"
    return f"cpu ({torch.get_num_threads()} threads)" if device.type == "cpu" else device.type


def adapt_to_device(
    config: BackendConfig,
    device: torch.device,
    gather: Callable[[Any], list[Any]] = lambda value: [value],
) -> BackendConfig:
    """The settings that will really be used, with a line for each that this machine lacks.

    With a world's `gather`, all ranks do without what any one of them lacks.
    """
    asked = config.precision
    require_fp8(config, detect_hardware(device), describe_device(device))
    may_change = asked in ("bf16", "fp16") and not config.force_precision
    if may_change and not all(gather(is_fast(asked, device))):
        real = "fp16" if device.type != "cpu" else "fp32"
        say(
            f"This {device.type} has no fast {asked}: using {real}. "
            "To emulate it, add --force-precision."
        )
        config = dataclasses.replace(config, precision=real)  # type: ignore[arg-type]
    if config.compile and (missing := [*filter(None, gather(_missing_for_compile(device)))]):
        say(f"Not compiling: that needs {missing[0]}.")
        config = dataclasses.replace(config, compile=False, cuda_graphs=False)
    if config.cuda_graphs and device.type != "cuda":
        say("Not using CUDA graphs: that needs a CUDA card.")
        config = dataclasses.replace(config, cuda_graphs=False)
    if config.tf32 and not all(gather(detect_hardware(device).is_at_least(8))):
        say("Not using TF32: that needs a CUDA card from Ampere on.")
        config = dataclasses.replace(config, tf32=False)
    if asked == "fp8" and not (config.compile or config.force_precision):
        say("Without --compile, fp8's casts are not fused, and it is likely slower than bf16.")
    return config


def require_fp8(config: BackendConfig, hardware: Hardware, name: str) -> None:
    if config.precision == "fp8" and not (hardware.has_fp8 or config.force_precision):
        raise ConfigError(
            f"--precision fp8 needs a card of compute capability 8.9 or later, such as an RTX 4090 "
            f"or an H100, and {name} is not one. Use --precision bf16, or --force-precision to "
            "emulate fp8 slowly."
        )


def is_fast(precision: str, device: torch.device) -> bool:
    if device.type == "cuda":
        return precision == "fp16" or detect_hardware(device).is_at_least(8)
    if device.type == "mps":
        return precision == "fp16" or torch.backends.mps.is_macos_or_newer(14, 0)
    features = torch.cpu.get_capabilities()
    return any(features.get(feature) for feature in _FAST_CPU_FEATURES[precision])


def _missing_for_compile(device: torch.device) -> str | None:
    if device.type == "mps":
        return "CUDA or a CPU"
    if device.type == "cpu":
        default = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
        compiler = os.environ.get("CXX", default)
        return None if shutil.which(compiler) else f"a C++ compiler ({compiler} was not found)"
    return (
        missing_for_triton() if detect_hardware(device).is_at_least(7) else "a card from Volta on"
    )
