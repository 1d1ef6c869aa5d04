"""Our DDP fit beside a bare DDP loop on the same model: python -m benchmarks.ddp_overhead"""

import json
import os
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

import mindtrain
from benchmarks.harness import (
    alternating,
    in_fresh_process,
    machine,
    median_and_spread,
    ratios_by_round,
)
from mindtrain.kernels.loss import loss_head
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset

MODEL, ROWS, LENGTH, ACCUMULATION, STEPS, ROUNDS = "minimind2-small", 1, 256, 2, 8, 3


def through_fit(folder: str) -> list[float]:
    shape = {"batch_size": ROWS, "max_seq_len": LENGTH, "grad_accum": ACCUMULATION}
    rest = {"train_steps": STEPS, "log_every": 1, "tracker": "none", "train.eval_rows": 2}
    mindtrain.fit({"model": MODEL, "backend": "ddp", "out_dir": folder} | shape | rest)
    records = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [record["tokens_per_s"] for record in records if "loss" in record]


def bare_loop() -> list[float]:
    device = torch.device(
        f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
    )
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    spec = gpt_spec(from_preset(MODEL))
    model = spec.load(spec.initial_weights(0), device)
    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ids, speeds = torch.randint(model.config.vocab_size, (ROWS, LENGTH), device=device), []
    tokens = ids.numel() * ACCUMULATION * dist.get_world_size()
    for _ in range(STEPS):
        began = time.perf_counter()
        for micro_step in range(1, ACCUMULATION + 1):
            with nullcontext() if micro_step == ACCUMULATION else wrapped.no_sync():
                (wrapped(ids, head=loss_head(ids))["loss"] / tokens).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        norm.item()
        speeds.append(tokens / (time.perf_counter() - began))
    dist.destroy_process_group()
    return speeds


def main() -> None:
    print(f"{machine()}\n{MODEL} in fp32, {ROWS} × {LENGTH} × {ACCUMULATION} on each of 2 ranks")
    speeds = {"mindtrain": [], "bare loop": []}
    for name in alternating(speeds, ROUNDS):
        with tempfile.TemporaryDirectory() as folder:
            case = {"name": name, "folder": folder}
            speeds[name].append(in_fresh_process("benchmarks.ddp_overhead", case, ranks=2))
    for name, results in speeds.items():
        print(f"{name:<11}{median_and_spread(results)} tokens/s")
    ratios = ratios_by_round(speeds["bare loop"], speeds["mindtrain"])
    print(f"step time, mindtrain / bare loop: {median_and_spread(ratios, '.3f')}")


if __name__ == "__main__" and not sys.argv[1:]:
    main()
elif __name__ == "__main__":
    case = json.loads(sys.argv[1])
    speeds = through_fit(case["folder"]) if case["name"] == "mindtrain" else bare_loop()
    if os.environ["RANK"] == "0":
        print(statistics.median(speeds[2:]))
