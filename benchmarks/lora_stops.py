"""Whether LoRA teaches a base model to end its replies: python -m benchmarks.lora_stops [FLAG...]

It trains SmolLM2-135M on short answers, and counts the replies to ten new questions that end by
themselves: greedy and sampled here, and greedy in PEFT. Any flags go to `fit`.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import mindtrain
from mindtrain.cli.main import main as command
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.generation.config import EngineConfig, SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.request import Request

BASE, ROOM = "HuggingFaceTB/SmolLM2-135M", 40
RECIPE = "--objective sft --lora-rank 16 --max-seq-len 128 --batch-size 2 --train-steps 40"
QUESTIONS = [
    "What is the capital of France?",
    "Name an animal that lives in the sea.",
    "What colour is the sky?",
    "Who wrote Hamlet?",
    "How many legs does a spider have?",
    "What do bees make?",
    "Which planet is the largest?",
    "Name a musical instrument.",
    "What is ice made of?",
    "Which language is spoken in Brazil?",
]


def short_answers() -> list[dict]:
    rng, words = random.Random(0), ("river", "table", "window", "garden", "pencil", "cloud", "dog")
    pairs = []
    for _ in range(100):
        a, b, word = rng.randint(1, 50), rng.randint(1, 50), rng.choice(words)
        pairs += [
            (f"What is {a} plus {b}?", f"It is {a + b}."),
            (f"Which is larger, {a} or {a + b}?", f"{a + b} is larger."),
            (f"What is the plural of {word}?", f"The plural is {word}s."),
        ]
    return [{"prompt": prompt, "response": response} for prompt, response in pairs]


def ours(run: str, temperature: float) -> list[tuple[str, bool]]:
    model, tokenizer = mindtrain.load(run)
    template = ChatTemplate(tokenizer)
    prompts = [template.prompt([{"role": "user", "content": text}]) for text in QUESTIONS]
    requests = (
        Request(prompt, SamplingConfig(ROOM, temperature, seed=seed), template.stop_ids)
        for seed, prompt in enumerate(prompts)
    )
    replies = Engine(model, tokenizer, EngineConfig()).run(requests)
    return [(reply.text, reply.finish == "stop") for reply in replies]


def in_peft(adapter: str) -> list[tuple[str, bool]]:
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(base, adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    ends, replies = transformers.GenerationConfig.from_pretrained(adapter).eos_token_id, []
    for text in QUESTIONS:
        turns = [{"role": "user", "content": text}]
        given = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**given, max_new_tokens=ROOM, do_sample=False, eos_token_id=ends)
        new = ids[0, given["input_ids"].shape[1] :].tolist()
        replies.append((tokenizer.decode(new, skip_special_tokens=True), new[-1] in ends))
    return replies


def main(flags: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data, run, adapter = (f"{folder}/{name}" for name in ("chats.json", "run", "adapter"))
        Path(data).write_text(json.dumps(short_answers()))
        fit = ["fit", "--init-from", BASE, "--data", data, "--out-dir", run, "--tracker", "none"]
        export = ["export", "--checkpoint", run, "--format", "peft", "--out", adapter]
        if command([*fit, *RECIPE.split(), *flags]) or command(export):
            sys.exit(1)
        # Greedy decoding can pick the end token by a hair from among its untrained twins.
        results = {"mindtrain": ours(run, 0), "sampled": ours(run, 1), "PEFT": in_peft(adapter)}
        for name, replies in results.items():
            print(f"{name}: {sum(ended for _, ended in replies)} of {len(replies)} replies end")
            for question, (text, _) in zip(QUESTIONS, replies, strict=True):
                print(f"  {question} {text!r:.100}")


if __name__ == "__main__":
    main(sys.argv[1:])
