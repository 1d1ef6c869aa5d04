"""From a config to its backend."""

import dataclasses
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from mindtrain.backends.config import BACKENDS, BackendConfig
from mindtrain.backends.contract import Backend
from mindtrain.backends.devices import adapt_to_device, find_device
from mindtrain.backends.launcher import Launch
from mindtrain.backends.process_group import join_world
from mindtrain.backends.process_settings import process_settings
from mindtrain.backends.startup import without_broken_compiler
from mindtrain.backends.world import World


@contextmanager
def open_backend(config: BackendConfig) -> Iterator[Backend]:
    launch = Launch.detect()
    with _on_device(config.device, launch) as device, join_world(device, launch) as world:
        config = adapt_to_device(config, device, world.gather)
        with process_settings(config, device):
            config = without_broken_compiler(config, world)
            yield make_backend(config, world, launch.by_deepspeed)


@contextmanager
def _on_device(name: str, launch: Launch) -> Iterator[torch.device]:
    """A launcher's rank keeps its card afterwards, as its process group lives on."""
    device = find_device(name, launch)
    if device.type != "cuda":
        yield device
        return
    # Unlike set_device, leaving this takes no memory on the card that it goes back to.
    with torch.cuda.device(device) if launch.size == 1 else nullcontext():
        torch.cuda.set_device(device)
        yield device


def make_backend(config: BackendConfig, world: World, by_deepspeed: bool = False) -> Backend:
    if config.name == "auto":
        config = dataclasses.replace(config, name=_automatic(config, world, by_deepspeed))
    return pkgutil.resolve_name(BACKENDS[config.name])(config, world)


def _automatic(config: BackendConfig, world: World, by_deepspeed: bool) -> str:
    needs_deepspeed = config.zero_stage is not None or config.deepspeed_config
    if by_deepspeed or needs_deepspeed or config.offload == "optimizer":
        return "deepspeed"
    if config.hybrid_shard or config.offload == "all":
        return "fsdp"
    return "ddp" if world.size > 1 else "single"
