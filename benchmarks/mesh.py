"""A rank's activations with a row on each mesh axis: python -m benchmarks.mesh [LENGTH]"""

import json
import sys

from benchmarks.harness import in_fresh_process, machine
from benchmarks.live_tensors import counting_environment, start_counting
from benchmarks.steps import bare_step
from mindtrain.backends.config import BackendConfig
from mindtrain.model.presets import from_preset

MESHES = {
    "fsdp": {},
    "--context-parallel 2": {"context_parallel": 2},
    "--tensor-parallel 2": {"tensor_parallel": 2},
}


def measure(settings: dict, length: int) -> None:
    """All that a step adds to the weights and optimizer state, so FSDP's buffers count too."""
    config = BackendConfig(name="fsdp", **settings)
    with bare_step(config, from_preset("minimind2-small"), 1, length) as (backend, step):
        read = start_counting()
        step()
        largest = max(backend.world.gather(read()))
        if backend.world.rank == 0:
            print(json.dumps(largest))


def main(length: int) -> None:
    print(f"{machine()}\nminimind2-small in fp32 on two ranks, with rows of {length:,} tokens")
    peaks = {}
    for name, settings in MESHES.items():
        with counting_environment() as env:
            work = {"settings": settings, "length": length}
            peaks[name] = in_fresh_process("benchmarks.mesh", work, env, ranks=2)
        change = peaks[name] / peaks["fsdp"] - 1
        print(f"{name:<22}{peaks[name] / 2**20:7,.0f} MiB{change:+8.1%}", flush=True)


if __name__ == "__main__":
    argument = json.loads(sys.argv[1]) if sys.argv[1:] else 8192
    measure(**argument) if isinstance(argument, dict) else main(argument)
