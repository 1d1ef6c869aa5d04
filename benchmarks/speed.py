"""Training speed beside transformers and litgpt, all compiled: python -m benchmarks.speed"""

import argparse
import statistics
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks import bf16_stand_in
from benchmarks.harness import machine, median_and_spread
from benchmarks.peers import DEVICE
from benchmarks.trainers import LITGPT_PYTHON, measure
from mindtrain.backends.memory import KEEP_FREED_PAGES
from mindtrain.model.matrices import flops_per_token
from mindtrain.model.presets import from_preset


def matrix_peak(precision: str) -> float:
    """FLOP/s of the best of several large products. Where bf16 has a stand-in, fp32's."""
    native = precision == "bf16" and not bf16_stand_in.is_needed()
    size = 8192 if DEVICE == "cuda" else 2048
    a = torch.randn(size, size, device=DEVICE, dtype=torch.bfloat16 if native else torch.float32)

    def seconds() -> float:
        began = time.perf_counter()
        (a @ a.T)[0, 0].item()
        return time.perf_counter() - began

    return 2 * size**3 / min(seconds() for _ in range(8))


def peers_for(model, wanted: list[str]) -> list[str]:
    if "litgpt" in wanted and (model.use_moe or model.qk_norm or model.positions == "learned"):
        return [peer for peer in wanted if peer != "litgpt"]
    if "litgpt" in wanted and not Path(LITGPT_PYTHON).exists():
        print("Skipped litgpt: it is not installed. launch/setup-litgpt.sh does that.")
        return [peer for peer in wanted if peer != "litgpt"]
    return wanted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minimind2-small")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--grad-accum", type=int, default=1)
    parser.add_argument("--max-seq-len", type=int, default=512)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--train-steps", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=["transformers", "litgpt"])
    parser.add_argument("--cuda-graphs", action="store_true")
    case = vars(parser.parse_args()) | {"compile": True}
    rounds, model = case.pop("rounds"), from_preset(case["model"])
    peers = peers_for(model, case.pop("peers"))
    print(machine(), case, sep="\n")
    if case["precision"] == "bf16" and bf16_stand_in.is_needed():
        print("This CPU has no bf16: all sides use the products of bf16_stand_in.py.")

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
            f"{name:<28}{median_and_spread(values)} tokens/s  {share:.0%} of the peak  "
            + memory.get(name, "")
        )
    ours, *theirs = map(statistics.median, speeds.values())
    if theirs:
        print(f"{ours / max(theirs):.2f} times the fastest peer")


if __name__ == "__main__":
    main()
