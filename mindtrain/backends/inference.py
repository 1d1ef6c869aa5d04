"""A stored model on one device, with the fastest kernels that run there."""

from mindtrain.backends.devices import DTYPES, choose_device
from mindtrain.backends.startup import without_broken_kernels
from mindtrain.backends.world import World
from mindtrain.checkpoint.source import ModelSource
from mindtrain.kernels.choice import choose_kernels
from mindtrain.model.gpt import GPT
from mindtrain.model.workload import model_workload


def load_for_inference(source: ModelSource, device: str, precision: str) -> GPT:
    world = World(choose_device(device))
    if precision == "auto":
        precision = "bf16" if world.hardware.is_at_least(8) else "fp32"
    work = model_workload(source.model_config, DTYPES[precision])
    hardware = without_broken_kernels(world, [work]).hardware
    model = source.model(world.device, work.dtype)
    model.kernels = choose_kernels(hardware, work)
    return model
