"""Peak memory beside transformers, each case in a fresh process: python -m benchmarks.memory"""

import math

from benchmarks.harness import machine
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


def peak_mib(trainer: str, settings: dict) -> float:
    case = SHAPE | {"train_steps": 2, "compile": False} | settings
    result = measure(trainer, case, RETURN_FREED_MEMORY)
    return result["peak_bytes"] / 2**20 if result else math.inf  # out of memory


def main() -> None:
    print(machine(), SHAPE, "MiB: allocated on CUDA, else resident above imports", sep="\n")
    # Fills the data cache, so that training a tokenizer is no part of any case.
    peak_mib("mindtrain", {"batch_size": 1, "train_steps": 1, "num_layers": 1})
    theirs = []
    for name, settings in THEIRS.items():
        theirs.append(peak_mib("transformers", settings))
        print(f"transformers, {name:<24}{theirs[-1]:>6,.0f}", flush=True)
    for name, settings in OURS.items():
        ours = peak_mib("mindtrain", settings)
        ratio = f"{ours / min(theirs):.2f} of their best"
        print(f"mindtrain, {name:<27}{ours:>6,.0f}  {ratio}", flush=True)


if __name__ == "__main__":
    main()
