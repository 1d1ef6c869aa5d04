"""Trains a peer on one case, and prints its speed and memory. Run by the other benchmarks.

It imports nothing of mindtrain's, so that litgpt's own environment can run it. The tokens are
random and already in memory, which spares the peers a loader.
"""

import ctypes
import json
import math
import platform
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks import bf16_stand_in

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


def transformers_model(shape, **options):
    import transformers

    if shape.positions == "learned":
        config = transformers.GPT2Config(
            vocab_size=shape.vocab_size,
            n_embd=shape.hidden_size,
            n_layer=shape.num_layers,
            n_head=shape.num_heads,
            activation_function={"gelu": "gelu_pytorch_tanh", "relu": "relu"}[shape.activation],
            tie_word_embeddings=shape.tie_head,
            use_cache=False,
            **dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
        )
    else:
        kind = "Qwen3Moe" if shape.use_moe else "Qwen3" if shape.qk_norm else "Llama"
        experts = {
            "num_experts": shape.num_experts,
            "num_experts_per_tok": shape.experts_per_token,
            "moe_intermediate_size": shape.ffn_size,
        }
        config = getattr(transformers, f"{kind}Config")(
            vocab_size=shape.vocab_size,
            hidden_size=shape.hidden_size,
            intermediate_size=shape.ffn_size,
            num_hidden_layers=shape.num_layers,
            num_attention_heads=shape.num_heads,
            num_key_value_heads=shape.num_kv_heads,
            head_dim=shape.hidden_size // shape.num_heads,
            tie_word_embeddings=shape.tie_head,
            use_cache=False,
            **experts if shape.use_moe else {},
        )
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def transformers_trainer(shape, case, **options):
    model = transformers_model(shape, **options).to(case["device"]).train()
    if case.get("grad_checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    forward = torch.compile(model) if case["compile"] else model
    return model, lambda ids: forward(input_ids=ids, labels=ids).loss


def expert_loop_trainer(shape, case):
    """Not compiled: the loop's sizes change in every step."""
    return transformers_trainer(shape, case | {"compile": False}, experts_implementation="eager")


def litgpt_trainer(shape, case):
    """The model of its `pretrain` command, compiled together with its loss."""
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    config = Config(
        block_size=case["max_seq_len"],
        padded_vocab_size=shape.vocab_size,
        n_layer=shape.num_layers,
        n_embd=shape.hidden_size,
        n_head=shape.num_heads,
        n_query_groups=shape.num_kv_heads,
        intermediate_size=shape.ffn_size,
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model = GPT(config)
    model.apply(model._init_weights)
    if shape.tie_head:
        model.transformer.wte.weight = model.lm_head.weight

    def loss_of(ids):
        return chunked_cross_entropy(model(ids), ids.roll(-1, 1), chunk_size=0)

    return model.to(case["device"]), torch.compile(loss_of) if case["compile"] else loss_of


def memory(field: str, device: str = DEVICE) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(case: dict) -> dict:
    device, accumulation = case["device"], case.get("grad_accum", 1)
    shape, before = SimpleNamespace(**case["shape"]), memory("VmRSS", device)
    if case.get("backend.tf32"):
        torch.set_float32_matmul_precision("high")
    model, loss_of = TRAINERS[case["trainer"]][0](shape, case)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True)

    half = HALVES.get(case["precision"])
    scaler = torch.amp.GradScaler(device, enabled=half == torch.float16)
    size = case["batch_size"], case["max_seq_len"]

    def step() -> torch.Tensor:
        for _ in range(accumulation):
            ids = torch.randint(shape.vocab_size, size, device=device)
            with torch.autocast(device, half, enabled=half is not None):
                loss = loss_of(ids)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    def speed(steps: int) -> float:
        """It waits for the device once, as mindtrain does for each record."""
        began = time.perf_counter()
        [step() for _ in range(steps)][-1].item()
        return steps * accumulation * math.prod(size) / (time.perf_counter() - began)

    total, every = case["train_steps"], case.get("log_every", 1)
    warm_up, *timed = (min(every, total - done) for done in range(0, total, every))
    speed(warm_up)
    result = {"speeds": list(map(speed, timed)), "batch_size": case["batch_size"]}
    result["peak_bytes"] = memory("VmHWM", device) - before
    if case.get("tuned") and device == "cpu" and platform.libc_ver()[0] == "glibc":
        for option, value in case["tuned"]:
            ctypes.CDLL(None).mallopt(option, value)
        result["tuned_speeds"] = list(map(speed, timed))
    return result


def unless_out_of_memory(run, case: dict) -> dict | None:
    try:
        return run(case)
    except Exception as error:  # the compiler wraps it, and cuBLAS has its own
        if re.search("out of memory|_STATUS_ALLOC_FAILED", str(error), re.IGNORECASE):
            return None
        raise


# Memory is counted from after these imports. Any torch optimizer imports the compiler's front end.
TRAINERS = {
    "transformers": (transformers_trainer, "transformers.models.llama.modeling_llama"),
    "transformers, expert loop": (expert_loop_trainer, "transformers"),
    "litgpt": (litgpt_trainer, "litgpt"),
}

if __name__ == "__main__":
    case = json.loads(sys.argv[1])
    if case["precision"] == "bf16" and bf16_stand_in.is_needed():
        bf16_stand_in.install()
    for module in ("torch._dynamo", TRAINERS[case["trainer"]][1]):
        __import__(module)
    print(json.dumps(unless_out_of_memory(train, case)))
