"""Finding out, before anything is planned, which fast kernels really run on these devices."""

from collections.abc import Iterable
from dataclasses import replace

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.memory import release_cached_memory
from mindtrain.backends.world import World
from mindtrain.console import say
from mindtrain.kernels import probe
from mindtrain.kernels.choice import Workload, choose_kernels
from mindtrain.transforms.compiling import compiler_failure


def without_broken_compiler(config: BackendConfig, world: World) -> BackendConfig:
    """Collective. On a CPU, finding the C++ compiler has been test enough."""
    if not (config.compile and world.hardware.is_cuda):
        return config
    cause = next(filter(None, world.gather(compiler_failure(world.device))), None)
    if cause is None:
        return config
    say(f"Not compiling: the compiler fails on this machine ({cause}).")
    return replace(config, compile=False, cuda_graphs=False)


def without_broken_kernels(world: World, workloads: Iterable[Workload]) -> World:
    """Collective, so that all ranks use the same kernels."""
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
