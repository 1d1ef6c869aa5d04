"""Held-out loss of the lean recipes beside fp32 AdamW's: python -m benchmarks.lean_loss A B FOLDER

Each trains for 1,000 steps with three seeds. Corpus A pretrains a model from nothing. AdamW's first
model is then tuned on corpus B, in full and by LoRA. The runs go to FOLDER, and can be resumed.
"""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import torch

import mindtrain
from benchmarks.harness import in_fresh_process, machine
from mindtrain.kernels.rounding import Noise

SEEDS = (0, 1, 2)
SHARED = {"train_steps": 1000, "batch_size": 4, "grad_accum": 2, "max_seq_len": 64}
SHARED |= {"eval_every": 0, "checkpoint_every": 0, "tracker": "none", "tracking.picture": False}
SHARED |= {"precision": "bf16" if torch.cuda.is_available() else "fp32"}
BF16 = {"param_dtype": "bf16"}
LEANEST = BF16 | {"optimizer": "adamw8bit"}
# In each group, the first is what the others are compared with.
PRETRAINING = {
    "fp32 AdamW": {},
    "bf16 AdamW": BF16,
    "bf16 AdamW, rounded to the nearest": BF16 | {"nearest": True},
    "bf16 8-bit AdamW": LEANEST,
    "bf16 8-bit AdamW, step in the backward": LEANEST | {"step_in_backward": True},
    "bf16 Muon": BF16 | {"optimizer": "muon"},
    "fp32 Muon": {"optimizer": "muon"},
    "bf16 Muon, at half its default rate": BF16 | {"optimizer": "muon", "lr": 0.005},
}
LORA = {
    "LoRA, fp32 base": {},
    "LoRA, bf16 base": BF16,
    "LoRA, int8 base": {"quantize_base": "int8"},
    "LoRA, nf4 base": {"quantize_base": "nf4"},
}
# At a fine-tuning rate, far more of the updates are below bf16's spacing.
FINE_TUNING = {name: PRETRAINING[name] for name in list(PRETRAINING)[:3]}


def fit(case: dict) -> dict:
    def half_way(noise: Noise, like: torch.Tensor) -> torch.Tensor:
        return torch.full_like(like, 2**15, dtype=torch.int32)

    with patch.object(Noise, "draw", half_way) if case.pop("nearest", False) else nullcontext():
        return mindtrain.fit(case)


def compare(title: str, recipes: dict, settings: dict, folder: str) -> None:
    def held_out_loss(name: str, seed: int) -> float:
        case = SHARED | settings | recipes[name] | {"seed": seed, "resume": True}
        case["out_dir"] = f"{folder}/{list(recipes).index(name)}-{seed}"
        return in_fresh_process("benchmarks.lean_loss", case, {"OMP_NUM_THREADS": "1"})["val_loss"]

    print(title, flush=True)
    means = []
    with ThreadPoolExecutor(2) as pool:
        runs = {name: [pool.submit(held_out_loss, name, s) for s in SEEDS] for name in recipes}
        for name, own in runs.items():
            losses = [run.result() for run in own]
            means.append(statistics.mean(losses))
            each = " ".join(f"{loss:.4f}" for loss in losses)
            print(f"  {name:<40}{each}  {means[-1] / means[0] - 1:+.2%}", flush=True)


def main(first: str, second: str, folder: str) -> None:
    print(machine())
    compare("pretraining", PRETRAINING, {"model": "tiny", "data": first}, f"{folder}/base")
    tuning = {"init_from": f"{folder}/base/0-0", "data": second}
    compare("LoRA", LORA, tuning | {"lora_rank": 8}, f"{folder}/lora")
    compare("fine-tuning", FINE_TUNING, tuning, f"{folder}/full")


if __name__ == "__main__" and sys.argv[1].startswith("{"):
    print(json.dumps(fit(json.loads(sys.argv[1]))))
elif __name__ == "__main__":
    main(*sys.argv[1:])
