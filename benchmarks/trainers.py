"""Trains one case in this process, and prints its speed and memory. Run by the other benchmarks."""

import importlib
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch

import mindtrain
from benchmarks import bf16_stand_in
from mindtrain.backends.memory import peak_memory
from mindtrain.model.presets import from_preset

WARM_UP_STEPS = 2


def train_mindtrain(case: dict) -> list[float]:
    """Through the real fit, data loading and logging included."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = {"out_dir": folder, "log_every": 1, "tracker": "none", "train.eval_rows": 1}
        mindtrain.fit(case | fixed | {"force_precision": True})
        records = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
        return [record["tokens_per_s"] for record in records if "loss" in record]


def train_transformers(case: dict) -> list[float]:
    """Llama of the same shape, with SDPA and fused AdamW, on random tokens already in memory."""
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    shape = from_preset(case["model"])
    config = transformers.LlamaConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        intermediate_size=shape.ffn_width,
        num_hidden_layers=shape.num_layers,
        num_attention_heads=shape.num_heads,
        num_key_value_heads=shape.kv_heads,
        tie_word_embeddings=shape.tie_head,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device).train()
    if case.get("grad_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)
    forward = torch.compile(model) if case["compile"] else model
    ids = torch.randint(shape.vocab_size, (case["batch_size"], case["max_seq_len"]), device=device)
    speeds = []
    for _ in range(case["train_steps"]):
        began = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=case["precision"] == "bf16"):
            loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        speeds.append(ids.numel() / (time.perf_counter() - began))
    return speeds


# Memory is counted from after these. Any torch optimizer imports the compiler's front end.
IMPORTS = {
    train_mindtrain: ("torch._dynamo", "mindtrain.training.fit"),
    train_transformers: ("torch._dynamo", "transformers.models.llama.modeling_llama"),
}

if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    train = {"mindtrain": train_mindtrain, "transformers": train_transformers}[case.pop("trainer")]
    if case["precision"] == "bf16" and bf16_stand_in.is_needed():
        bf16_stand_in.install()
    for module in (*IMPORTS[train], *["torchao.optim"] * (case.get("optimizer") == "adamw8bit")):
        importlib.import_module(module)
    cuda = torch.cuda.is_available()
    before = 0 if cuda else psutil.Process().memory_info().rss
    speeds = train(case)
    peak = peak_memory(torch.device("cuda" if cuda else "cpu"))["peak_memory_bytes"] - before
    speed = statistics.median(speeds[WARM_UP_STEPS:] or speeds[-1:])
    print(json.dumps({"tokens_per_s": speed, "peak_bytes": peak}))
