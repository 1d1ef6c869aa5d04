"""Choosing the device and the backend, and finding out which fast paths work on this machine."""

import importlib.util
import os
import pkgutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import torch

from mindtrain.backends.base import Backend, Job
from mindtrain.backends.config import BACKENDS, BLOCKWISE, BackendConfig
from mindtrain.backends.devices import adapt_to_device, find_device
from mindtrain.backends.launcher import Launch, restoring_variables
from mindtrain.backends.memory import release_cached_memory
from mindtrain.backends.parent_watchdog import stopping_with_launcher
from mindtrain.backends.process_group import join_world
from mindtrain.backends.process_settings import process_settings
from mindtrain.backends.world import World
from mindtrain.console import say
from mindtrain.kernels import probe
from mindtrain.kernels.choice import Workload, choose_kernels
from mindtrain.model.spec import ModelSpec
from mindtrain.transforms.compiling import compiler_failure


@contextmanager
def open_world(config: BackendConfig) -> Iterator[tuple[BackendConfig, World]]:
    """Joins the other ranks. Yields the settings as this machine will run them, and the world."""
    launch = Launch.detect()
    with (
        stopping_with_launcher(launch),
        _on_device(config.device, launch) as device,
        join_world(device, launch, config.rank_timeout) as world,
    ):
        config = adapt_to_device(config, device, world.gather)
        with process_settings(config, device):
            config = _without_broken_compiler(config, world)
            yield replace(config, name=_backend_name(config, world, launch.by_deepspeed)), world


def make_backend(config: BackendConfig, world: World, job: Job) -> Backend:
    config = replace(config, name=_backend_name(config, world))
    if config.is_blockwise or config.offload_activations:  # Both keep only the blocks' inputs.
        config = replace(
            config, grad_checkpointing="block", recompute_layers=None, recompute_segments=None
        )
    path = BLOCKWISE if config.is_blockwise else BACKENDS[config.name]
    return pkgutil.resolve_name(path)(config, world, job)


def _backend_name(config: BackendConfig, world: World, by_deepspeed: bool = False) -> str:
    if config.name != "auto":
        return config.name
    needs_deepspeed = config.zero_stage is not None or config.deepspeed_config
    # Several ranks divide what they offload. One rank needs no library for it.
    offload = config.offload if world.size > 1 and not config.step_in_backward else "none"
    if by_deepspeed or needs_deepspeed or offload == "optimizer":
        return "deepspeed"
    if config.hybrid_shard or config.mesh or offload == "all":
        return "fsdp"
    return "ddp" if world.size > 1 else "single"


def offloading_backend(
    spec: ModelSpec, asked: BackendConfig, settings: BackendConfig, world: World
) -> BackendConfig:
    """What `auto` has chosen for offload may not suit the model, which is known only later."""
    is_narrow = spec.storage != "fp32"
    of_fsdp, of_zero = asked.hybrid_shard or asked.mesh, asked.zero_stage is not None
    names_library = of_fsdp or of_zero or asked.deepspeed_config or Launch.detect().by_deepspeed
    if asked.name != "auto" or asked.offload == "none" or asked.step_in_backward or names_library:
        return settings
    if is_narrow and asked.offload == "optimizer" and world.size > 1:  # ZeRO would hold fp32.
        return replace(settings, name="ddp")
    if not (is_narrow or spec.has_chained_blocks):  # The libraries take any model of a user's.
        if asked.offload == "all":
            return replace(settings, name="fsdp")
        if importlib.util.find_spec("deepspeed"):
            return replace(settings, name="deepspeed")
    return settings


@contextmanager
def _on_device(name: str, launch: Launch) -> Iterator[torch.device]:
    """A launcher's rank keeps its card afterwards, because its process group lives on."""
    device = find_device(name, launch)
    if device.type != "cuda":
        yield device
        return
    # Unlike set_device, leaving this context takes no memory on the card that it returns to.
    with (
        torch.cuda.device(device) if launch.size == 1 else nullcontext(),
        restoring_variables("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ):
        torch.cuda.set_device(device)
        if launch.by_scheduler:  # DeepSpeed takes these for the card's index
            os.environ["LOCAL_RANK"] = os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(device.index)
        yield device


def _without_broken_compiler(config: BackendConfig, world: World) -> BackendConfig:
    """On a CPU it is enough that `adapt_to_device` has found the C++ compiler."""
    if not (config.compile and world.hardware.is_cuda):
        return config
    cause = next(filter(None, world.gather(compiler_failure(world.device))), None)
    if cause is None:
        return config
    say(f"Not compiling: the compiler fails on this machine ({cause}).")
    return replace(config, compile=False, cuda_graphs=False)


def without_broken_kernels(world: World, workloads: Iterable[Workload]) -> World:
    """This is collective, so that all ranks use the same kernels."""
    hardware = world.hardware
    if hardware.device_type == "cpu":  # the test suite runs these kernels
        return world
    for work in workloads:
        found = world.gather(list(probe.failures(hardware, work, world.device)))
        causes = {(operation, name): cause for rank in found for operation, name, cause in rank}
        hardware = replace(hardware, failed=hardware.failed | set(causes))
        for (operation, name), cause in causes.items():
            instead = choose_kernels(hardware, work).names()[operation]
            say(f"The {name} kernel for {operation} failed ({cause}). Going on with {instead}.")
    release_cached_memory()
    return replace(world, hardware=hardware)
