"""SFT beside a padded transformers loop and TRL: python -m benchmarks.sft ALPACA_FILE TOKENIZER

All train random weights on rows of 512 with fused AdamW, and count the assistant's tokens. TRL
needs `pip install trl`. It runs packed and compiled, and again padded only to similar lengths.
Further arguments are settings, as in `model=llama-1b lora=16 rows=16 rounds=1`, or --no-trl.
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
from unittest.mock import patch

import torch

import mindtrain
from benchmarks.harness import (
    alternating,
    changed,
    in_fresh_process,
    machine,
    median_and_spread,
    ratio_and_spread,
)
from benchmarks.peers import DEVICE, memory, transformers_model
from benchmarks.trainers import shape_of
from mindtrain.data.chat.conversations import RecordReader
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.tracking.metrics_file import read_metrics
from mindtrain.training.callbacks.checkpointing import Checkpointer

LENGTH, WARM_UP, BF16 = 512, 2, DEVICE == "cuda"
SETTINGS = {"model": "minimind2-small", "lora": 0, "rows": 4, "steps": 8, "rounds": 3}


def examples(case: dict) -> list[dict]:
    template, result = ChatTemplate(load_tokenizer(case["tokenizer"])), []
    for record in json.loads(Path(case["file"]).read_bytes()):
        ids, learned = (x[:LENGTH] for x in template.encode(RecordReader(record).conversation()))
        labels = [token if wanted else -100 for token, wanted in zip(ids, learned, strict=True)]
        result.append({"input_ids": ids, "labels": labels})
    random.Random(0).shuffle(result)
    return result


def their_model(case: dict) -> torch.nn.Module:
    """On a card, a frozen base is in bf16, as people load it."""
    vocabulary = {"vocab_size": load_tokenizer(case["tokenizer"]).vocab_size}
    with torch.device(DEVICE):
        model = transformers_model(SimpleNamespace(**shape_of(case["model"]) | vocabulary))
    if not (rank := case["lora"]):
        return model
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    return get_peft_model(model.bfloat16() if BF16 else model, lora)


def ours(case: dict) -> dict:
    config = {"objective": "sft", "data": case["file"], "tokenizer": case["tokenizer"]}
    config |= {"model": case["model"], "vocab_size": load_tokenizer(case["tokenizer"]).vocab_size}
    config |= {"batch_size": case["rows"], "max_seq_len": LENGTH, "train_steps": case["steps"]}
    config |= {"lora_rank": case["lora"], "amp": BF16, "compile": True, "log_every": 1}
    config |= {"param_dtype": "bf16"} if BF16 and case["lora"] else {}
    config |= {"tracker": "none", "train.eval_rows": 1, "keep_before_decay": False}
    with tempfile.TemporaryDirectory() as folder, patch.object(Checkpointer, "_save"):
        mindtrain.fit(config | {"out_dir": folder})
        log = [record for record in read_metrics(Path(folder)) if "loss" in record][WARM_UP - 1 :]
    steps = [(b["tokens"] - a["tokens"], b["tokens_per_s"]) for a, b in itertools.pairwise(log)]
    return {"speed": sum(n for n, _ in steps) / sum(n / speed for n, speed in steps)}


def padded(case: dict) -> dict:
    """Every step costs the same, so its targets are the whole file's average."""
    data, model = examples(case), their_model(case)
    optimizer, forward = torch.optim.AdamW(model.parameters(), fused=True), torch.compile(model)
    size = case["rows"]
    for step in range(case["steps"]):
        if step == WARM_UP:
            began = time.perf_counter()
        rows = [data[(step * size + row) % len(data)] for row in range(size)]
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
    seconds = (time.perf_counter() - began) / (case["steps"] - WARM_UP)
    targets = sum(label >= 0 for row in data for label in row["labels"]) / len(data)
    filled = sum(len(row["input_ids"]) for row in data) / len(data) / LENGTH
    return {"speed": size * targets / seconds, "note": f"rows {filled:.0%} full"}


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
        "per_device_train_batch_size": 3 * case["rows"],
        "train_sampling_strategy": "group_by_length",
    }
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            folder,
            max_length=LENGTH,
            max_steps=case["steps"] + 1,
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
                "gradient_accumulation_steps": case["rows"],
            }
            if case["packed"]
            else by_length,
        )
        Timed(
            their_model(case),
            settings,
            train_dataset=datasets.Dataset.from_list(examples(case)),
            processing_class=transformers.AutoTokenizer.from_pretrained(case["tokenizer"]),
        ).train()
    starts = starts[len(starts) * WARM_UP // (case["steps"] + 1) :]
    return {"speed": sum(count for _, count in starts[:-1]) / (starts[-1][0] - starts[0][0])}


def main(file: str, tokenizer: str, *words: str) -> None:
    settings = changed(SETTINGS, (word for word in words if word != "--no-trl"))
    cases = {"mindtrain": {"side": "ours"}, "transformers, padded": {"side": "padded"}}
    if importlib.util.find_spec("trl") and "--no-trl" not in words:
        if not BF16:  # On a card, its packing is meant for the flash-attn package.
            cases["TRL, packed"] = {"side": "trl", "packed": True, "compiled": True}
        cases["TRL, grouped by length"] = {"side": "trl", "packed": False, "compiled": False}
    else:
        print("Skipped TRL.")
    print(f"{machine()}; {settings}")
    speeds, notes = {name: [] for name in cases}, {}
    for name in alternating(cases, settings["rounds"]):
        case = cases[name] | settings | {"file": file, "tokenizer": tokenizer}
        result = in_fresh_process("benchmarks.sft", case)
        speeds[name].append(result["speed"])
        notes[name] = f"{result['peak'] / 2**20:,.0f} MiB  {result.get('note', '')}"
    for name, values in speeds.items():
        print(f"{name:<24}{median_and_spread(values)} target tokens/s  {notes[name]}")
    ours = speeds.pop("mindtrain")
    for name, theirs in speeds.items():
        print(f"mindtrain / {name:<24}{ratio_and_spread(ours, theirs)}")


if __name__ == "__main__" and sys.argv[1].startswith("{"):
    case = json.loads(sys.argv[1])
    result = {"ours": ours, "padded": padded, "trl": trl}[case["side"]](case)
    print(json.dumps(result | {"peak": memory("VmHWM")}))
elif __name__ == "__main__":
    main(*sys.argv[1:])
