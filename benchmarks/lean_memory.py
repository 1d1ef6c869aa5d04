"""Bytes per parameter of the lean recipes on a CPU: python -m benchmarks.lean_memory [GROUP...]

Each figure is the peak resident memory of the real command above its imports, in a fresh process
with glibc's default settings. A first command loads, trains, evaluates and saves, and a second
resumes and does the same. The peer of QLoRA needs bitsandbytes and accelerate.
"""

import importlib
import json
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarks.harness import in_fresh_process, machine
from benchmarks.peers import memory, transformers_model
from benchmarks.trainers import shape_of

ROWS, LENGTH, RANK = 1, 128, 16
STEP = f"--batch-size {ROWS} --grad-accum 2 --max-seq-len {LENGTH} --train-steps 3 --device cpu"
QUIET = "--train.eval_rows 2 --tracker none --tracking.picture 0 --log-every 1 --checkpoint-every 1"
TOKENIZER = "openai-community/gpt2"
FULL = f"--model gpt-406m --tokenizer {TOKENIZER} --param-dtype bf16 --optimizer adamw8bit"
QLORA = f"--lora-rank {RANK} --quantize-base nf4 --grad-checkpointing"
# Each has its flags, and the most bytes per parameter that it may take.
GROUPS = {
    "bf16": (FULL, 7.0),
    "step-in-backward": (f"{FULL} --step-in-backward", 5.0),
    "qlora": (QLORA, 1.3),
}


def command(words: list[str]) -> dict:
    libraries = ("torch._dynamo", "torchao.optim", "torchao.quantization", "tokenizers")
    for module in (*libraries, "mindtrain.training.trainer"):
        importlib.import_module(module)
    from mindtrain.cli.main import main

    imports = memory("VmRSS", "cpu")
    with redirect_stdout(sys.stderr):
        assert main(words) == 0
    return {"imports": imports, "peak": memory("VmHWM", "cpu")}


def peer(folder: str) -> dict:
    """transformers with PEFT and bitsandbytes, at their leanest: bf16, and checkpointing."""
    import bitsandbytes  # noqa: F401
    import peft
    import transformers
    import transformers.models.llama.modeling_llama

    from benchmarks import bf16_stand_in

    if bf16_stand_in.is_needed():
        bf16_stand_in.install()
    imports = memory("VmRSS", "cpu")
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=nf4, dtype=torch.bfloat16, device_map="cpu"
    )
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    loading = memory("VmHWM", "cpu")
    Path("/proc/self/clear_refs").write_text("5")
    for _ in range(2):
        for _ in range(2):
            ids = torch.randint(model.config.vocab_size, (ROWS, LENGTH))
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {"loading": loading - imports, "training": memory("VmHWM", "cpu") - imports}


def write_base(folder: str) -> dict:
    """llama-1b with random weights, as a Hugging Face folder in bf16."""
    shape = SimpleNamespace(**shape_of("llama-1b"))
    transformers_model(shape, dtype=torch.bfloat16).save_pretrained(folder)
    return {}


def run(name: str, *arguments: object) -> dict:
    return in_fresh_process("benchmarks.lean_memory", {"name": name, "arguments": arguments})


def measure(group: str, folder: str) -> bool:
    import mindtrain
    from mindtrain.cli.training import Plan

    flags, limit = GROUPS[group]
    if group == "qlora":
        run("write_base", f"{folder}/base")
        run("command", ["tokenizer", "--out-dir", f"{folder}/base"])
        flags += f" --init-from {folder}/base"
    words = f"{flags} {STEP} {QUIET}".split()
    parsed, settings = Plan.parse(words)
    plan = mindtrain.plan(parsed.resolve(settings))
    # So that tokenizing the data is no part of the figure.
    data = ["--init-from", f"{folder}/base"] if group == "qlora" else ["--tokenizer", TOKENIZER]
    run("command", ["prepare", *data, "--max-seq-len", str(LENGTH)])
    first = run("command", ["fit", *words, "--out-dir", f"{folder}/run", "--stop-after", "2"])
    second = run("command", ["fit", "--resume", f"{folder}/run"])
    count, peak = plan["parameters"], max(first["peak"], second["peak"])
    each = [(result["peak"] - result["imports"]) / count for result in (first, second)]
    copy = plan["items"]["state_copy"]
    print(
        f"{group}: {each[0]:.3f} bytes per parameter, {each[1]:.3f} when resumed (limit {limit}). "
        f"The plan's tensors are {(plan['tensor_bytes'] + copy) / count:.2f}; its peak is "
        f"{plan['peak_bytes'] / peak - 1:+.1%} off the process's {peak / 2**20:,.0f} MiB.",
        flush=True,
    )
    if group == "qlora" and find_spec("bitsandbytes"):
        theirs = run("peer", f"{folder}/base")
        print(
            ", ".join(f"{size / count:.2f} in {part}" for part, size in theirs.items()), "with PEFT"
        )
    return max(each) <= limit and abs(plan["peak_bytes"] / peak - 1) <= 0.05


def main(groups: list[str]) -> None:
    print(machine("cpu"))
    missed = []
    for group in groups:
        with tempfile.TemporaryDirectory() as folder:
            missed += [] if measure(group, folder) else [group]
    if missed:
        sys.exit(f"Past a limit: {', '.join(missed)}.")


if __name__ == "__main__" and "".join(sys.argv[1:]).startswith("{"):
    work = json.loads(sys.argv[1])
    print(json.dumps(globals()[work["name"]](*work["arguments"])))
elif __name__ == "__main__":
    main(sys.argv[1:] or list(GROUPS))
