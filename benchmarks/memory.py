"""Peak memory beside transformers, each case in a fresh process: python -m benchmarks.memory"""

import math

from benchmarks.harness import machine
from benchmarks.peers import DEVICE
from benchmarks.trainers import measure

SHAPE = {"model": "minimind2-small", "batch_size": 16, "max_seq_len": 512, "precision": "bf16"}
# Without it, glibc keeps freed tensors, and resident memory says little about what is in use.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}
BLOCK = {"grad_checkpointing": True}
THEIRS = {"plain": {}, "checkpointing": BLOCK, "checkpointing, compiled": BLOCK | {"compile": True}}
EIGHT_BIT = BLOCK | {"optimizer": "adamw8bit"}
BF16 = EIGHT_BIT | {"param_dtype": "bf16"}
OURS = {
    "block": BLOCK,
    "block, adamw8bit": EIGHT_BIT,
    "the same in bf16": BF16,
    "leanest": BF16 | {"step_in_backward": True, "offload_activations": True},
}


def run(trainer: str, settings: dict) -> dict:
    case = SHAPE | {"train_steps": 2, "compile": False} | settings
    out_of_memory = {"peak_bytes": math.inf, "plan_error": math.nan}
    return measure(trainer, case, RETURN_FREED_MEMORY) or out_of_memory


def main() -> None:
    print(machine(), SHAPE, "MiB: allocated on CUDA, else resident above imports", sep="\n")
    # Fills the data cache, so that training a tokenizer is no part of any case.
    run("mindtrain", {"batch_size": 1, "train_steps": 1, "num_layers": 1})
    theirs = []
    for name, settings in THEIRS.items():
        theirs.append(run("transformers", settings)["peak_bytes"] / 2**20)
        print(f"transformers, {name:<24}{theirs[-1]:>6,.0f}", flush=True)
    for name, settings in OURS.items():
        result = run("mindtrain", settings)
        ours = result["peak_bytes"] / 2**20
        line = f"mindtrain, {name:<27}{ours:>6,.0f}  {ours / min(theirs):.2f} of their best"
        if DEVICE == "cpu":  # On a card, the plan has more than what is allocated.
            line += f"; the plan is {result['plan_error']:+.1%} off the whole process"
        print(line, flush=True)


if __name__ == "__main__":
    main()
