"""Each family of presets and each switch, on the device and in fp32 on the CPU."""

import json
import random
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from benchmarks.gpu_check.comparison import compare
from benchmarks.gpu_check.results import Skipped
from benchmarks.gpu_check.runs import SMALL, new_folder, require_package, require_setting
from mindtrain.backends.devices import choose_device
from mindtrain.kernels.hardware import detect_hardware

FAMILIES = {
    "Llama": {"model": "minimind2-small"},
    "Qwen3": {"model": "minimind3"},
    "GPT-2": {"model": "gpt2-124m"},
    "MoE with a shared expert": {"model": "minimind2-moe"},
    "Qwen3 MoE": {"model": "minimind3-moe"},
}
LLAMA, QWEN3, GPT2, MOE, QWEN3_MOE = FAMILIES.values()
# Heads as wide as the presets', and rows that span several of a kernel's tiles.
ON_A_CARD = {"hidden_size": 256, "max_seq_len": 256, "vocab_size": 6400}
ON_THE_CPU = {key: SMALL[key] for key in ("hidden_size", "max_seq_len")} | {"vocab_size": 2048}
_SHAPE = {"num_layers": 2, "model.num_heads": 4, "batch_size": 2, "grad_accum": 2}
# From 5 * 2**20 activations on, the compiler writes other reductions, and real runs get those.
_LARGE = {"hidden_size": 512, "model.num_heads": 8, "num_layers": 1}
_LARGE |= {"max_seq_len": 512, "batch_size": 24, "grad_accum": 1}
_HALF = {"precision": "bf16"}  # or fp16, on a card that has no bf16
_SFT, _DPO, _LORA = {"objective": "sft"}, {"objective": "dpo"}, {"lora_rank": 8}
_WINDOW = {"model.sliding_window": 20, "model.global_layers": [1]}
_GEMMA = {"model.head_size": 256, "model.activation": "geglu", "model.post_norm": True}


def settings_by_name() -> Iterator[tuple[str, dict]]:
    for name, family in FAMILIES.items():
        yield f"{name}, fp32", family
        yield f"{name}, 16 bits", family | _HALF
    yield "gpt-406m's untied head and ReLU", {"model": "gpt-406m"} | _HALF
    yield "an odd vocabulary", {"model": "gpt-406m", "vocab_size": 6397} | _HALF
    yield "TF32", LLAMA | {"backend.tf32": True}
    yield "TF32, MoE", MOE | {"backend.tf32": True}
    yield "fp16", LLAMA | {"precision": "fp16"}
    yield "packed rows, fp32", QWEN3 | _SFT
    yield "packed rows", LLAMA | _SFT | _HALF
    yield "packed rows, fp16", GPT2 | _SFT | {"precision": "fp16"}
    yield "packed rows, MoE", MOE | _SFT | _HALF
    yield "LoRA", LLAMA | _SFT | _LORA | _HALF
    yield "LoRA with tokens' rows", LLAMA | _SFT | _LORA | _HALF | {"model.lora_token_ids": [1, 2]}
    yield "sliding window, fp32", LLAMA | _WINDOW
    yield "sliding window, packed rows", LLAMA | _WINDOW | _SFT | _HALF
    yield "sliding window, Gemma's blocks", LLAMA | _WINDOW | _GEMMA | _HALF
    yield "DPO", LLAMA | _DPO | _HALF
    yield "DPO with LoRA, fp32", LLAMA | _DPO | _LORA
    for mode in ("selective", "ffn", "attention", "block", "segments"):
        yield f"recomputation: {mode}", LLAMA | _HALF | {"grad_checkpointing": mode}
    yield "recomputation: selective, MoE", MOE | _HALF | {"grad_checkpointing": "selective"}
    yield "deterministic", LLAMA | _HALF | {"deterministic": True}
    yield "deterministic, packed MoE", MOE | _SFT | _HALF | {"deterministic": True}
    yield "muon", LLAMA | _HALF | {"optimizer": "muon"}
    yield "muon, MoE, fp32", MOE | {"optimizer": "muon"}
    yield "adamw8bit", LLAMA | _HALF | {"optimizer": "adamw8bit"}
    yield "fp8", LLAMA | {"precision": "fp8"}
    compiled = _HALF | {"compile": True}
    yield "compiled", LLAMA | compiled
    yield "compiled, a large batch", LLAMA | compiled | _LARGE
    yield "CUDA graphs", LLAMA | compiled | {"cuda_graphs": True}
    yield "compiled, packed rows with LoRA", LLAMA | _SFT | _LORA | compiled
    yield "compiled, MoE", MOE | compiled
    yield "compiled, fp8", LLAMA | compiled | {"precision": "fp8"}


def cases(device: str) -> dict:
    return {name: partial(check, device, settings) for name, settings in settings_by_name()}


def check(device: str, settings: dict) -> str:
    _skip_what_is_absent(device, settings)
    size = ON_A_CARD if device == "cuda" else ON_THE_CPU
    settings = _SHAPE | size | settings | {"device": device, "force_precision": device == "cpu"}
    if settings["model"].startswith("minimind"):
        settings["model.num_kv_heads"] = 2
    if objective := settings.get("objective"):
        settings["data"] = _conversations(objective, settings["max_seq_len"])
    return compare(settings)


def _skip_what_is_absent(device: str, settings: dict) -> None:
    is_fp8 = settings.get("precision") == "fp8"
    if is_fp8 and device == "cuda" and not detect_hardware(choose_device(device)).has_fp8:
        raise Skipped("needs a card with fp8")
    if is_fp8 or settings.get("optimizer") == "adamw8bit":
        require_package("torchao")
    if settings.get("compile") and device == "cpu":
        raise Skipped("needs a card: the rehearsal compiles nothing")
    tf32, compiled = (settings.get(name, False) for name in ("backend.tf32", "compile"))
    require_setting(device, tf32=tf32, compile=compiled)


@cache
def _conversations(objective: str, length: int) -> Path:
    """Of many lengths, so that a row holds several, and their bounds fall anywhere."""
    rng, words = random.Random(0), ("the", "cat", "sees", "a", "dog", "and", "my", "friend")

    def text() -> str:
        return " ".join(rng.choices(words, k=rng.randint(1, max(2, length // 8))))

    keys = ("prompt", "response") if objective == "sft" else ("prompt", "chosen", "rejected")
    file = new_folder() / f"{objective}.jsonl"
    file.write_text("".join(json.dumps({k: text() for k in keys}) + "\n" for _ in range(96)))
    return file
