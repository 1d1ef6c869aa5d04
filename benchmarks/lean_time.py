"""What each switch that saves memory costs in time: python -m benchmarks.lean_time [ROUNDS]"""

import statistics
import sys
from collections import defaultdict

from benchmarks.harness import alternating, machine, ratio_and_spread
from benchmarks.peers import DEVICE
from benchmarks.trainers import measure

SHAPE = {"model": "minimind2-small", "batch_size": 2, "grad_accum": 2, "max_seq_len": 256}
SHAPE |= {"train_steps": 3, "precision": "fp32"}
if DEVICE == "cuda":
    SHAPE |= {"model": "gpt-406m", "vocab_size": 6400, "max_seq_len": 1024, "batch_size": 4}
    SHAPE |= {"train_steps": 6, "precision": "bf16"}
LORA = {"lora_rank": 16}
SWITCHES = {
    "none": {},
    "--optimizer adamw8bit": {"optimizer": "adamw8bit"},
    "--optimizer muon": {"optimizer": "muon"},
    "--param-dtype bf16": {"param_dtype": "bf16"},
    "--step-in-backward": {"step_in_backward": True},
    "--step-in-backward --grad-clip 0": {"step_in_backward": True, "grad_clip": 0},
    "--offload optimizer": {"offload": "optimizer"},
    "--offload all": {"offload": "all"},
    "--offload-activations": {"offload_activations": True},
    "--lora-rank 16": LORA,
    "--lora-rank 16 --quantize-base int8": LORA | {"quantize_base": "int8"},
    "--lora-rank 16 --quantize-base nf4": LORA | {"quantize_base": "nf4"},
}


def main(rounds: int) -> None:
    print(machine(), SHAPE, "time of a step, as a multiple of that with no switch", sep="\n")
    speeds = defaultdict(list)
    for name in alternating(SWITCHES, rounds):
        result = measure("mindtrain", SHAPE | SWITCHES[name])
        speeds[name].append(statistics.median(result["speeds"]))
    for name, own in speeds.items():
        print(f"{name:<40}{ratio_and_spread(speeds['none'], own)}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 3)
