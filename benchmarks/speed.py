"""Training speed beside transformers and litgpt, all compiled: python -m benchmarks.speed"""

import argparse
import statistics
import sys
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.harness import alternating, machine, median_and_spread, ratio_and_spread
from benchmarks.trainers import LITGPT_PYTHON, measure_what_fits
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import DTYPES, adapt_to_device, card_name, choose_device
from mindtrain.backends.memory import KEEP_FREED_PAGES
from mindtrain.backends.process_settings import matmul_precision
from mindtrain.errors import MindtrainError
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.planning.cards import Card, recognise_card

# A card is timed over several steps, as waiting for each would leave it idle between them.
DEFAULTS = {
    "cpu": {"batch_size": 8, "grad_accum": 1, "train_steps": 5, "log_every": 1},
    "cuda": {"batch_size": 32, "grad_accum": 8, "train_steps": 25, "log_every": 5},
}


def utilisation_notes(case: dict, rate: float) -> list[str]:
    card = _known_card(case)
    return [f"{_utilisation(case, card, rate):.0%} of the {card.name}'s peak"] if card else []


def _known_card(case: dict) -> Card | None:
    """The table of cards has no rate for TF32."""
    in_tf32 = case["precision"] == "fp32" and case["backend.tf32"]
    return None if in_tf32 else recognise_card(card_name(torch.device(case["device"])))


def _flops_per_token(case: dict) -> int:
    return gpt_spec(from_preset(case["model"])).flops_per_token(case["max_seq_len"])


def _utilisation(case: dict, card: Card, rate: float) -> float:
    return rate * _flops_per_token(case) / card.flops(case["precision"])


def notes(case: dict, result: dict) -> list[str]:
    rows = result["batch_size"]
    found = [f"{result['peak_bytes'] / 2**20:,.0f} MiB"]
    if rows < case["batch_size"]:
        found.append(f"{rows} row(s) at a time, as more ran out of memory")
    return found


def matrix_peak(case: dict) -> float:
    """FLOP/s of the best of several large products."""
    size = 8192 if case["device"] == "cuda" else 2048
    a = torch.randn(size, size, device=case["device"], dtype=DTYPES[case["precision"]])

    def seconds() -> float:
        began = time.perf_counter()
        (a @ a)[0, 0].item()
        return time.perf_counter() - began

    with matmul_precision("high" if case["backend.tf32"] else "highest"):
        return 2 * size**3 / min(seconds() for _ in range(8))


def is_installed(peer: str) -> bool:
    return bool(find_spec(peer)) or (peer == "litgpt" and Path(LITGPT_PYTHON).exists())


def peers_for(model, wanted: list[str]) -> list[str]:
    if model.use_moe or model.qk_norm or model.positions == "learned":
        wanted = [peer for peer in wanted if peer != "litgpt"]
    for peer in (peer for peer in wanted if not is_installed(peer)):
        print(f"Skipped {peer}: it is not installed. docs/benchmarks.md says how.")
    peers = [peer for peer in wanted if is_installed(peer)]
    # transformers' grouped experts ignore autocast, and fall back to a slow path when compiled.
    return peers + ["transformers, expert loop"] * (model.use_moe and "transformers" in peers)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, peers = parser.add_argument, ["transformers", "litgpt"]
    add("--model", default="minimind2-small")
    add("--device", choices=("auto", *DEFAULTS), default="auto")
    for name in DEFAULTS["cpu"]:
        sizes = f"default: {DEFAULTS['cpu'][name]}, or {DEFAULTS['cuda'][name]} on a card"
        add(f"--{name.replace('_', '-')}", type=int, help=sizes)
    add("--max-seq-len", type=int, default=512)
    add("--precision", choices=list(DTYPES), default="bf16", help="beside fp8, peers use bf16")
    add("--rounds", type=int, default=3)
    add("--peers", nargs="*", choices=peers, default=peers)
    add("--cuda-graphs", action="store_true")
    add("--compile", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args(argv)
    try:
        options.device = "cuda" if choose_device(options.device).type == "cuda" else "cpu"
    except MindtrainError as error:
        parser.error(str(error))
    for name, value in DEFAULTS[options.device].items():
        setattr(options, name, value if getattr(options, name) is None else getattr(options, name))
    if min(getattr(options, name) for name in (*DEFAULTS["cpu"], "rounds")) < 1:
        parser.error("sizes, steps and rounds must be at least 1.")
    if options.train_steps <= options.log_every:
        parser.error(f"the first {options.log_every} step(s) only warm up. Raise --train-steps.")
    return options


def case_of(options: argparse.Namespace) -> dict:
    case = {name: value for name, value in vars(options).items() if name not in ("rounds", "peers")}
    # An emulated precision slows every trainer down, so use the one that the hardware has.
    asked = BackendConfig(
        precision=options.precision, tf32=options.device == "cuda", compile=options.compile
    )
    real = adapt_to_device(asked, torch.device(options.device))
    return case | {"precision": real.precision, "backend.tf32": real.tf32, "compile": real.compile}


def main() -> None:
    options = parse()
    case, model = case_of(options), from_preset(options.model)
    trainers = ["mindtrain", *peers_for(model, options.peers)]
    print(machine(options.device), case, sep="\n", flush=True)

    # Each trainer gets one speed per round, which is the median of that run's timed steps.
    speeds, remarks, peaks, out_of_memory = defaultdict(list), {}, [], set()
    for trainer in alternating(trainers, options.rounds):
        if trainer in out_of_memory:
            continue
        peaks.append(matrix_peak(case))
        torch.cuda.empty_cache()  # the trainers are other processes
        tuning = {"tuned": KEEP_FREED_PAGES} if trainer != "mindtrain" else {}
        result = measure_what_fits(trainer, case | tuning)
        if result is None and trainer == "mindtrain":
            sys.exit("mindtrain ran out of memory, even with one row at a time.")
        if result is None:
            print(f"{trainer} ran out of memory, even with one row at a time.")
            out_of_memory.add(trainer)
            continue
        remarks[trainer] = notes(case, result)
        speeds[trainer].append(statistics.median(result["speeds"]))
        if "tuned_speeds" in result:
            speeds[f"{trainer}, our allocator"].append(statistics.median(result["tuned_speeds"]))
        print(f"  {trainer}: {speeds[trainer][-1]:,.0f} tokens/s", file=sys.stderr, flush=True)
    report(case, speeds, remarks, peaks)


def report(case: dict, speeds: dict, remarks: dict, peaks: list[float]) -> None:
    flops, ours = _flops_per_token(case), speeds["mindtrain"]
    print(f"Median (range) of {len(ours)} alternated round(s). Ratios are taken within each round.")
    print(f"matrix peak {median_and_spread([p / 1e9 for p in peaks])} GFLOP/s")
    for name, values in speeds.items():
        rate = statistics.median(values)
        share = f"{rate * flops / statistics.median(peaks):.0%} of the matrix peak"
        cells = [share, *utilisation_notes(case, rate), *remarks.get(name, [])]
        print(f"{name:<42}{median_and_spread(values)} tokens/s  {'  '.join(cells)}")
    for name, theirs in speeds.items():
        if name != "mindtrain":
            # A peer that ran out of memory has only the rounds before that.
            print(f"mindtrain / {name:<42}{ratio_and_spread(ours[: len(theirs)], theirs)}")


if __name__ == "__main__":
    main()
