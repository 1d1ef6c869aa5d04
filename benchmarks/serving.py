"""The server beside transformers and llama.cpp's server: python -m benchmarks.serving

llama-server is used if it is on PATH. All get prompts of the same lengths, and decode greedily: in
fp32, or on a card in bf16.
"""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import torch
import transformers

from benchmarks.harness import alternating, listening, machine, median_and_spread, ratio_and_spread
from mindtrain.tokenizer.loading import load_tokenizer

ROUNDS = 3
LENGTHS = range(16, 257, 16)  # Each is the length of one prompt, and of one reply.
ROOT = Path(__file__).parents[1]
ALONE = [(32, 128)]
ON_A_CARD = torch.cuda.is_available()


def mixed() -> list[tuple[int, int]]:
    return list(zip(LENGTHS, random.Random(0).sample(LENGTHS, len(LENGTHS)), strict=True))


def english(model: str) -> Iterator[int]:
    """The licence and the manual. Each token is used once, so that no cache of prefixes helps."""
    files = [ROOT / "LICENSE", *sorted(ROOT.glob("docs/*.md"))]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return iter(load_tokenizer(model).encode(text.encode("ascii", "ignore").decode()))


def over_http(client: httpx.Client, requests: list[tuple[list[int], int]]) -> None:
    def ask(prompt: list[int], new: int) -> None:
        body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True}
        answer = client.post("/v1/completions", json=body)
        assert answer.is_success and answer.json()["usage"]["completion_tokens"] == new, answer.text

    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(ask, *zip(*requests, strict=True)))


def in_one_batch(model, requests: list[tuple[list[int], int]]) -> None:
    """Padded on the left. It goes on until the longest reply ends, as `generate` does."""
    width = max(len(prompt) for prompt, _ in requests)
    ids = torch.tensor([[0] * (width - len(p)) + p for p, _ in requests], device=model.device)
    new = max(new for _, new in requests)
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    made = model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=new, **options)
    assert made.cpu().shape[1] == width + new


def tokens_per_second(run, text: Iterator[int], lengths: list[tuple[int, int]]) -> float:
    requests = [([next(text) for _ in range(size)], new) for size, new in lengths]
    began = time.perf_counter()
    run(requests)
    return sum(new for _, new in lengths) / (time.perf_counter() - began)


def by_the_command(model: str, checkout: str) -> float:
    """From its first piece of text to its last, so that loading the model does not count."""
    words = ["generate", "--checkpoint", model, "--prompt", "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11,"]
    words = [sys.executable, "-m", "mindtrain", *words, "--greedy", "--max-new-tokens", "128"]
    with subprocess.Popen(
        words, cwd=checkout, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        times = [time.perf_counter() for _ in iter(run.stdout.read1, b"")]
    assert len(times) > 120, "It has stopped early."
    return 127 / (times[-1] - times[1])


def report(title: str, measure: dict, baseline: str) -> None:
    speeds = {name: [] for name in measure}
    for name in alternating(measure, ROUNDS):
        speeds[name].append(measure[name]())
    print(title)
    for name, values in speeds.items():
        ratio = ratio_and_spread(values, speeds[baseline])
        print(f"  {name:<14}{median_and_spread(values, '.1f')} tokens/s, {ratio} times", flush=True)


def main(model: str, old: str | None) -> None:
    print(f"{machine()}\n{model}; only the tokens that were asked for count")
    ours, dtype = (
        [sys.executable, "-m", "mindtrain"],
        torch.bfloat16 if ON_A_CARD else torch.float32,
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    with ExitStack() as held:
        runs = {
            "transformers": partial(in_one_batch, theirs.to("cuda" if ON_A_CARD else "cpu")),
            "mindtrain": partial(
                over_http, held.enter_context(listening(*ours, "serve", "--checkpoint", model))
            ),
        }
        if shutil.which("llama-server"):
            file = f"{held.enter_context(tempfile.TemporaryDirectory())}/model.gguf"
            export = [
                "export",
                "--checkpoint",
                model,
                "--out",
                file,
                "--dtype",
                "bf16" if ON_A_CARD else "fp32",
            ]
            subprocess.run([*ours, *export], check=True, capture_output=True)
            # Without one cache for all slots, it is half as fast here.
            sizes = [
                "--kv-unified",
                "--parallel",
                "16",
                "--ctx-size",
                str(16 * 2 * (max(LENGTHS) + 16)),
            ]
            server = listening(
                "llama-server",
                "--model",
                file,
                "--host",
                "127.0.0.1",
                "--threads",
                str(torch.get_num_threads()),
                *sizes,
            )
            runs["llama.cpp"] = partial(over_http, held.enter_context(server))
        text = english(model)
        for run in runs.values():
            tokens_per_second(run, text, [(16, 8)] * 16)
        for title, lengths in (("16 requests at once", mixed()), ("one request", ALONE)):
            measure = {
                name: partial(tokens_per_second, run, text, lengths) for name, run in runs.items()
            }
            report(title, measure, "transformers")
    if old:
        report(
            "generate",
            {
                "old": partial(by_the_command, model, old),
                "new": partial(by_the_command, model, "."),
            },
            "old",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", nargs="?", help="a checkout whose `generate` is timed too")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    main(**vars(parser.parse_args()))
