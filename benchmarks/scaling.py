"""Whether time and memory grow linearly: python -m benchmarks.scaling"""

import json
import sys

from benchmarks.harness import in_fresh_process, machine
from benchmarks.live_tensors import counting_environment
from benchmarks.recomputation import one_step
from mindtrain.model.presets import from_preset

BASE = {"rows": 2, "layers": 2, "length": 256}
SWEEPS = {
    "rows": ("seconds", [1, 2, 4, 8]),
    "layers": ("seconds", [2, 4, 8, 16]),
    "length": ("MiB", [1024, 2048, 4096, 8192]),
}


def measure(rows: int, layers: int, length: int, repeats: int) -> dict:
    model = from_preset("minimind2-small", num_layers=layers)
    steps = [one_step({"precision": "fp32"}, rows, model, length) for _ in range(repeats)]
    return {"seconds": min(seconds for seconds, _ in steps), "MiB": steps[-1][1] / 2**20}


def sweep() -> dict:
    return {
        name: [
            measure(**BASE | {name: size}, repeats=3 if unit == "seconds" else 1)[unit]
            for size in sizes
        ]
        for name, (unit, sizes) in SWEEPS.items()
    }


def main() -> None:
    with counting_environment() as env:
        results = in_fresh_process("benchmarks.scaling", {}, env)
    print(f"{machine()}\nminimind2-small from {BASE}. Linear growth keeps the slopes alike.")
    for name, (unit, sizes) in SWEEPS.items():
        values = results[name]
        slopes = [(values[i + 1] - values[i]) / (sizes[i + 1] - sizes[i]) for i in range(3)]
        print(
            f"{name} {sizes}: {unit} {', '.join(f'{v:.4g}' for v in values)}; "
            f"slopes {', '.join(f'{s:.3g}' for s in slopes)}"
        )


if __name__ == "__main__":
    print(json.dumps(sweep())) if sys.argv[1:] else main()
