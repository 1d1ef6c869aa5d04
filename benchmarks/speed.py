"""Training speed beside transformers, both compiled: python -m benchmarks.speed"""

import argparse
import statistics

from benchmarks import bf16_stand_in
from benchmarks.harness import in_fresh_process, machine, median_and_spread

TARGET = 1.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minimind2-small")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-seq-len", type=int, default=512)
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--train-steps", type=int, default=6)
    parser.add_argument("--rounds", type=int, default=3)
    case = vars(parser.parse_args()) | {"compile": True}
    rounds = case.pop("rounds")
    print(machine(), case, sep="\n")
    if case["precision"] == "bf16" and bf16_stand_in.is_needed():
        print("This CPU has no bf16: both sides use the products of bf16_stand_in.py.")

    speeds = {"mindtrain": [], "transformers": []}
    for _ in range(rounds):
        for trainer, results in speeds.items():
            result = in_fresh_process("benchmarks.trainers", case | {"trainer": trainer})
            results.append(result["tokens_per_s"])
    for trainer, results in speeds.items():
        print(f"{trainer:<14}{median_and_spread(results)} tokens/s")
    ours, theirs = map(statistics.median, speeds.values())
    print(f"ratio {ours / theirs:.2f} (target: {TARGET} or more)")


if __name__ == "__main__":
    main()
