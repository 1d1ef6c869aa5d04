"""Training speed beside transformers and litgpt, all compiled: python -m benchmarks.speed"""

import argparse
import statistics
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.harness import machine, median_and_spread
from benchmarks.peers import DEVICE
from benchmarks.trainers import LITGPT_PYTHON, measure
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import DTYPES, adapt_to_device
from mindtrain.backends.memory import KEEP_FREED_PAGES
from mindtrain.model.matrices import flops_per_token
from mindtrain.model.presets import from_preset


def matrix_peak(precision: str) -> float:
    """FLOP/s of the best of several large products."""
    size = 8192 if DEVICE == "cuda" else 2048
    a = torch.randn(size, size, device=DEVICE, dtype=DTYPES[precision])

    def seconds() -> float:
        began = time.perf_counter()
        (a @ a)[0, 0].item()
        return time.perf_counter() - began

    return 2 * size**3 / min(seconds() for _ in range(8))


def peers_for(model, wanted: list[str]) -> list[str]:
    if model.use_moe or model.qk_norm or model.positions == "learned":
        wanted = [peer for peer in wanted if peer != "litgpt"]
    present = {"litgpt": Path(LITGPT_PYTHON).exists(), "transformers": find_spec("transformers")}
    for peer in (peer for peer in wanted if not present[peer]):
        print(f"Skipped {peer}: it is not installed. docs/benchmarks.md says how.")
    peers = [peer for peer in wanted if present[peer]]
    # Its grouped experts ignore autocast, and fall back to a slow path when compiled.
    return peers + ["transformers, expert loop"] * (model.use_moe and "transformers" in peers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minimind2-small")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--grad-accum", type=int, default=1)
    parser.add_argument("--max-seq-len", type=int, default=512)
    parser.add_argument("--precision", choices=list(DTYPES), default="bf16")
    parser.add_argument("--train-steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["transformers", "litgpt"])
    parser.add_argument("--cuda-graphs", action="store_true")
    case = vars(parser.parse_args()) | {"compile": True}
    rounds, model = case.pop("rounds"), from_preset(case["model"])
    peers = peers_for(model, case.pop("peers"))
    # What the machine only emulates is no trainer's best.
    asked = BackendConfig(precision=case["precision"])
    case["precision"] = adapt_to_device(asked, torch.device(DEVICE)).precision
    print(machine(), case, sep="\n")

    speeds, memory, peaks = defaultdict(list), {}, []
    for _ in range(rounds):
        for trainer in ("mindtrain", *peers):
            peaks.append(matrix_peak(case["precision"]))
            tuning = {"tuned": KEEP_FREED_PAGES} if trainer in peers else {}
            result = measure(trainer, case | tuning)
            memory[trainer] = f"{result['peak_bytes'] / 2**20:,.0f} MiB"
            speeds[trainer] += result["speeds"]
            if "tuned_speeds" in result:
                speeds[f"{trainer}, our allocator"] += result["tuned_speeds"]

    peak, flops = statistics.median(peaks), flops_per_token(model, case["max_seq_len"])
    print(f"matrix peak {median_and_spread([p / 1e9 for p in peaks])} GFLOP/s")
    for name, values in speeds.items():
        share = statistics.median(values) * flops / peak
        print(
            f"{name:<42}{median_and_spread(values)} tokens/s  {share:.0%} of the peak  "
            + memory.get(name, "")
        )
    ours, *theirs = map(statistics.median, speeds.values())
    if theirs:
        print(f"{ours / max(theirs):.2f} times the fastest peer")


if __name__ == "__main__":
    main()
