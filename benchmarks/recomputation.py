"""What each mode saves and costs: python -m benchmarks.recomputation [--chart docs/memory.png]"""

import argparse
import json
import statistics
import sys
import time

import torch

from benchmarks import bf16_stand_in
from benchmarks.harness import (
    alternating,
    in_fresh_process,
    machine,
    median_and_spread,
    ratios_by_round,
)
from benchmarks.live_tensors import counting_environment, start_counting
from benchmarks.steps import bare_step
from mindtrain.backends.config import BackendConfig
from mindtrain.model.presets import from_preset

MODEL, LENGTH = from_preset("minimind2-small"), 512
MODES = {
    mode: {"grad_checkpointing": mode}
    for mode in ("none", "selective", "ffn", "attention", "block", "segments")
} | {"ffn, first 7": {"grad_checkpointing": "ffn", "recompute_layers": 7}}


def one_step(settings: dict, rows: int, model=MODEL, length: int = LENGTH) -> tuple[float, int]:
    read = start_counting()
    config = BackendConfig(**{"precision": "bf16"} | settings, force_precision=True)
    with bare_step(config, model, rows, length) as (_, step):
        began = time.perf_counter()
        step().grad_norm.item()
        return time.perf_counter() - began, read()


def measure(rows: int, rounds: int, modes: list[str]) -> dict:
    """The modes take turns in one process, so that the machine's drift affects all alike."""
    if bf16_stand_in.is_needed():
        bf16_stand_in.install()
    one_step(MODES["selective"], 1)
    results = {name: [] for name in modes}
    for name in alternating(results, rounds):
        results[name].append(one_step(MODES[name], rows))
    return results


def draw(points: dict, rows: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.8), dpi=110, layout="tight")
    axes = figure.subplots()
    for name, (extra, mib) in points.items():
        axes.plot(100 * extra, mib, "o", color="tab:blue")
        below = name in ("ffn, first 7",)
        axes.annotate(
            name, (100 * extra, mib), (-20, -14) if below else (6, 4), textcoords="offset points"
        )
    axes.set(
        xlabel="extra time per step (%)",
        ylabel="peak of live tensors (MiB)",
        ylim=(0, 1.12 * points["none"][1]),
    )
    device = "a GPU" if torch.cuda.is_available() else "a CPU"
    axes.set_title(f"minimind2-small, {rows} × {LENGTH}, bf16, measured on {device}")
    axes.margins(x=0.12)
    axes.grid(alpha=0.3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--modes", nargs="+", default=list(MODES), help="none must be among them")
    parser.add_argument("--chart")
    options = parser.parse_args()
    with counting_environment() as env:
        case = {"rows": options.rows, "rounds": options.rounds, "modes": options.modes}
        results = in_fresh_process("benchmarks.recomputation", case, env)
    print(f"{machine()}\nminimind2-small, {options.rows} × {LENGTH}, bf16, not compiled")
    seconds = {name: [s for s, _ in turns] for name, turns in results.items()}
    points = {}
    for name, turns in results.items():
        extras = [ratio - 1 for ratio in ratios_by_round(seconds[name], seconds["none"])]
        peak = turns[-1][1]
        points[name] = statistics.median(extras), peak / 2**20
        print(
            f"{name:<14}{peak / 2**20:7,.0f} MiB  saves {1 - peak / results['none'][-1][1]:5.1%}  "
            f"{median_and_spread(seconds[name], '.2f')} s  time {median_and_spread(extras, '+.1%')}"
        )
    if options.chart:
        draw(points, options.rows, options.chart)


if __name__ == "__main__" and "".join(sys.argv[1:]).startswith("{"):
    print(json.dumps(measure(**json.loads(sys.argv[1]))))
elif __name__ == "__main__":
    main()
