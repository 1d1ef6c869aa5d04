"""The plan beside the live tensors of real fits: python -m benchmarks.planner [GROUP...]"""

import json
import os
import shutil
import sys
import tempfile
from unittest.mock import patch

import torch

from benchmarks import bf16_stand_in
from benchmarks.harness import in_fresh_process, machine
from benchmarks.live_tensors import counting_environment, start_counting
from mindtrain.cli.main import main as command
from mindtrain.training.callbacks.evaluation import Evaluator

SMALL = "--model minimind2-small --num-layers 6"
MODES = ("none", "selective", "ffn", "attention", "block", "segments")
# Rows × length × accumulation, and flags. Large presets are cut in depth to keep this short.
EAGER = [
    "16x128x1 --model tiny",
    "4x1024x2 --model tiny --grad-checkpointing",
    "2x128x1 --model tiny --precision fp16",
    "16x256x2 --model tiny-moe",
    "16x256x1 --model tiny-moe --amp --grad-checkpointing selective",
    "1x128x1 --model minimind2-small",
    "1x256x2 --model minimind2-small --amp",
    "1x2048x1 --model minimind2-small --num-layers 2 --dropout 0.1",
    *(f"2x512x1 {SMALL} --amp --grad-checkpointing {mode}" for mode in MODES),
    f"2x256x2 {SMALL} --grad-checkpointing --recompute-layers 2",
    f"1x128x1 {SMALL} --optimizer adamw8bit",
    "1x128x1 --model minimind2-small --num-layers 2 --optimizer muon",
    "2x512x1 --model minimind2 --num-layers 2 --amp",
    "1x512x1 --model minimind2-moe --num-layers 2 --amp --grad-checkpointing ffn",
    "2x512x1 --model minimind3 --num-layers 2",
    "2x512x1 --model minimind3-moe --num-layers 1 --amp",
    "1x512x1 --model gpt2-124m --num-layers 1 --grad-checkpointing selective",
    "1x1024x1 --model gpt-406m --num-layers 2 --vocab-size 6400",
    "1x256x1 --model llama-1b --num-layers 1 --vocab-size 6400 --amp",
]
COMPILED = [
    f"2x512x1 {SMALL} --compile --amp",
    f"2x512x1 {SMALL} --compile --amp --grad-checkpointing",
    f"2x512x1 {SMALL} --compile --amp --grad-checkpointing selective",
    f"1x512x2 {SMALL} --compile --amp",
    "16x256x2 --model tiny-moe --compile",
]
SHARDED = [
    f"1x256x{accumulation} {SMALL} {flags}"
    for accumulation, flags in [
        (1, "--backend ddp --amp"),
        (1, "--backend fairscale"),
        (2, "--backend fairscale --amp"),
        (2, "--backend fsdp --amp"),
        (1, "--backend fsdp --grad-checkpointing"),
        (1, "--backend fsdp --amp --offload all"),
        (1, "--zero-stage 1"),
        (2, "--zero-stage 1 --amp"),
        (2, "--zero-stage 2 --amp"),
        (1, "--zero-stage 2 --grad-checkpointing"),
        (1, "--zero-stage 2 --amp --offload optimizer"),
        (2, "--zero-stage 3 --amp"),
        (1, "--zero-stage 3 --grad-checkpointing"),
        (1, "--backend fsdp --optimizer muon"),
        (1, "--zero-stage 3 --optimizer muon"),
        (1, "--backend fsdp --optimizer adamw8bit"),
        (1, "--zero-stage 2 --optimizer adamw8bit"),
    ]
]
MESH = [
    f"1x2048x1 {SMALL} --context-parallel 2",
    f"1x1024x2 {SMALL} --context-parallel 2 --amp --grad-checkpointing",
    f"1x2048x1 {SMALL} --tensor-parallel 2",
    f"1x1024x2 {SMALL} --tensor-parallel 2 --amp --grad-checkpointing selective",
    "2x512x1 --model minimind2-moe --num-layers 2 --expert-parallel 2",
]
BF16 = "16x512x1 --model minimind2-small --amp --param-dtype bf16 --optimizer adamw8bit"
LEAN = [f"{BF16} --grad-checkpointing", f"{BF16} --step-in-backward --offload-activations"]
ON_A_GPU = [f"32x512x2 {SMALL} --amp --grad-checkpointing {mode}" for mode in ("none", "block")]
QUICK = [*ON_A_GPU, f"{ON_A_GPU[0]} --compile"] if torch.cuda.is_available() else EAGER[:2]
# Each group has its cases, its ranks (0 for no launcher) and the error above which the run fails.
GROUPS = {
    "lean": (LEAN, 0, 0.05),
    "quick": (QUICK, 0, 0.15),
    "eager": (EAGER, 0, 0.05),
    "compiled": (COMPILED, 0, 0.15),
    "sharded": (SHARDED, 2, 0.05),
    "mesh": (MESH, 2, 0.05),
}


def measure(case: str, folder: str) -> dict:
    """Two steps, an evaluation and a save, through the real command."""
    shape, *flags = case.split()
    for flag, size in zip(
        ("--batch-size", "--max-seq-len", "--grad-accum"), shape.split("x"), strict=True
    ):
        flags += [flag, size]
    flags += ["--train-steps=2", "--tracker=none", f"--out-dir={folder}", "--tracking.picture=0"]
    flags += ["--force-precision"] * (not torch.cuda.is_available())
    flags += [
        "--train.eval_rows",
        str(int(shape.split("x")[0]) * int(os.environ.get("WORLD_SIZE", 1))),
    ]
    peaks, evaluate, read = {}, Evaluator._evaluate, start_counting()

    def after_training(evaluator, trainer):
        peaks.update(training=read(), predicted=trainer.run.plan.tensor_bytes)
        return evaluate(evaluator, trainer)

    with patch.object(Evaluator, "_evaluate", after_training):
        assert command(["fit", *flags]) == 0
    peaks["afterwards"] = read()
    if "WORLD_SIZE" in os.environ:
        by_rank = [0] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(by_rank, peaks["training"])
        peaks["training"] = max(by_rank)  # a plan is for the fullest rank
        read = start_counting()
        assert command(["fit", "--resume", folder, "--train-steps=4"]) == 0
        peaks["resumed"] = read()
    if os.environ.get("RANK", "0") == "0":
        shutil.rmtree(folder)
    return peaks


def main(groups: list[str]) -> None:
    print(f"{machine()}\nMiB predicted, measured, error, in evaluation and saving, when resumed")
    for group in groups:
        cases, ranks, tolerance = GROUPS[group]
        with counting_environment() as env, tempfile.TemporaryDirectory() as folder:
            work = {"cases": cases, "folder": folder}
            results = in_fresh_process("benchmarks.planner", work, env, ranks)
        errors = [result["predicted"] / result["training"] - 1 for result in results]
        for case, result, error in zip(cases, results, errors, strict=True):
            mib = {name: size / 2**20 for name, size in result.items()}
            later = "".join(f"{mib.get(name, 0):6.0f}" for name in ("afterwards", "resumed"))
            print(f"{mib['predicted']:6.0f}{mib['training']:6.0f}{error:+8.1%}{later}  {case}")
        worst = max(map(abs, errors))
        print(f"{group}: {len(cases)} runs, largest error {worst:.1%}", flush=True)
        if worst > tolerance:
            sys.exit(f"The plan is off by more than {tolerance:.0%}.")


if __name__ == "__main__" and "".join(sys.argv[1:]).startswith("{"):
    work = json.loads(sys.argv[1])
    if bf16_stand_in.is_needed():
        bf16_stand_in.install()
    results = [measure(case, f"{work['folder']}/{i}") for i, case in enumerate(work["cases"])]
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results))
elif __name__ == "__main__":
    main(sys.argv[1:] or ["eager", "lean", "compiled", "sharded", "mesh"])
