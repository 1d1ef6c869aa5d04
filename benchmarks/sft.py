"""SFT beside a padded transformers loop and TRL: python -m benchmarks.sft ALPACA_FILE TOKENIZER

All train the 26M model on rows of 512, compiled and with fused AdamW, and count the assistant's
tokens. TRL needs `pip install trl`, and a last flag --no-trl leaves it out. It runs packed, and
again padded only to similar lengths.
"""

import importlib.util
import itertools
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import mindtrain
from benchmarks.harness import (
    alternating,
    in_fresh_process,
    machine,
    median_and_spread,
    ratio_and_spread,
)
from benchmarks.peers import DEVICE, transformers_model
from benchmarks.trainers import shape_of
from mindtrain.data.chat.conversations import read_conversation
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.tracking.metrics_file import read_metrics

PRESET, LENGTH, ROWS, WARM_UP, STEPS, ROUNDS = "minimind2-small", 512, 4, 2, 8, 3
BF16 = DEVICE == "cuda"


def examples(case: dict) -> list[dict]:
    template, result = ChatTemplate(load_tokenizer(case["tokenizer"])), []
    for record in json.loads(Path(case["file"]).read_bytes()):
        ids, learned = (x[:LENGTH] for x in template.encode(read_conversation(record)))
        labels = [token if wanted else -100 for token, wanted in zip(ids, learned, strict=True)]
        result.append({"input_ids": ids, "labels": labels})
    random.Random(0).shuffle(result)
    return result


def ours(case: dict) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        mindtrain.fit(
            {
                "objective": "sft",
                "model": PRESET,
                "data": case["file"],
                "tokenizer": case["tokenizer"],
            }
            | {"batch_size": ROWS, "max_seq_len": LENGTH, "train_steps": STEPS, "amp": BF16}
            | {
                "compile": True,
                "log_every": 1,
                "tracker": "none",
                "train.eval_rows": 1,
                "out_dir": folder,
            }
        )
        log = [record for record in read_metrics(Path(folder)) if "loss" in record][WARM_UP - 1 :]
    steps = [(b["tokens"] - a["tokens"], b["tokens_per_s"]) for a, b in itertools.pairwise(log)]
    return {"speed": sum(n for n, _ in steps) / sum(n / speed for n, speed in steps)}


def padded(case: dict) -> dict:
    """Every step costs the same, so its targets are the whole file's average."""
    data, model = examples(case), transformers_model(SimpleNamespace(**shape_of(PRESET))).to(DEVICE)
    optimizer, forward = torch.optim.AdamW(model.parameters(), fused=True), torch.compile(model)
    for step in range(STEPS):
        if step == WARM_UP:
            began = time.perf_counter()
        rows = data[step * ROWS :][:ROWS]
        batch = {
            key: torch.tensor(
                [row[key] + [fill] * (LENGTH - len(row[key])) for row in rows], device=DEVICE
            )
            for key, fill in (("input_ids", 0), ("labels", -100))
        }
        with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
            loss = forward(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
    seconds = (time.perf_counter() - began) / (STEPS - WARM_UP)
    targets = sum(label >= 0 for row in data for label in row["labels"]) / len(data)
    filled = sum(len(row["input_ids"]) for row in data) / len(data) / LENGTH
    return {"speed": ROWS * targets / seconds, "note": f"rows {filled:.0%} full"}


def trl(case: dict) -> dict:
    import datasets
    import transformers
    from trl import SFTConfig, SFTTrainer

    starts = []

    class Timed(SFTTrainer):
        def training_step(self, model, inputs, *more):
            starts.append((time.perf_counter(), int((inputs["labels"] >= 0).sum())))
            return super().training_step(model, inputs, *more)

    by_length = {
        "per_device_train_batch_size": 3 * ROWS,
        "train_sampling_strategy": "group_by_length",
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_length=LENGTH,
            max_steps=STEPS + 1,
            bf16=BF16,
            use_cpu=DEVICE == "cpu",
            gradient_checkpointing=False,
            optim="adamw_torch_fused",
            torch_compile=case["compiled"],
            save_strategy="no",
            report_to=[],
            **{
                "packing": True,
                "per_device_train_batch_size": 1,
                "gradient_accumulation_steps": ROWS,
            }
            if case["packed"]
            else by_length,
        )
        Timed(
            transformers_model(SimpleNamespace(**shape_of(PRESET))),
            settings,
            train_dataset=datasets.Dataset.from_list(examples(case)),
            processing_class=transformers.AutoTokenizer.from_pretrained(case["tokenizer"]),
        ).train()
    starts = starts[len(starts) * WARM_UP // (STEPS + 1) :]
    return {"speed": sum(count for _, count in starts[:-1]) / (starts[-1][0] - starts[0][0])}


def main(file: str, tokenizer: str, *flags: str) -> None:
    cases = {"mindtrain": {"side": "ours"}, "transformers, padded": {"side": "padded"}}
    if importlib.util.find_spec("trl") and "--no-trl" not in flags:
        cases["TRL, packed"] = {"side": "trl", "packed": True, "compiled": True}
        cases["TRL, grouped by length"] = {"side": "trl", "packed": False, "compiled": False}
    else:
        print("Skipped TRL.")
    print(machine())
    speeds, notes = {name: [] for name in cases}, {}
    for name in alternating(cases, ROUNDS):
        case = cases[name] | {"file": file, "tokenizer": tokenizer}
        result = in_fresh_process("benchmarks.sft", case)
        speeds[name].append(result["speed"])
        notes[name] = result.get("note", "")
    for name, values in speeds.items():
        print(f"{name:<24}{median_and_spread(values)} target tokens/s  {notes[name]}")
    ours = speeds.pop("mindtrain")
    for name, theirs in speeds.items():
        print(f"mindtrain / {name:<24}{ratio_and_spread(ours, theirs)}")


if __name__ == "__main__" and sys.argv[1].startswith("{"):
    case = json.loads(sys.argv[1])
    print(json.dumps({"ours": ours, "padded": padded, "trl": trl}[case["side"]](case)))
elif __name__ == "__main__":
    main(*sys.argv[1:])
