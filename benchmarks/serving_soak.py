"""1,000 requests from 50 clients: python -m benchmarks.serving_soak [CHECKPOINT]

A tenth are malformed, and a tenth are abandoned. Each of the others must get the text that whole
passes of the plain model give, with no cache and no batch. The KV cache is too small for a full
batch, so sequences also wait for it.
"""

import json
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import torch

import mindtrain
from benchmarks.harness import listening
from mindtrain.data.chat.template import ChatTemplate

REQUESTS, CLIENTS, LONGEST = 1000, 50, 16
MALFORMED = (b"{", b"\xff\xfe", b"[" * 9999, b" " * 2**21, b'{"prompt": 1}', b'{"prompt": [-1]}')
WORDS = ["one", "two", "three", "four", "the", "cat", "sees", "a", "dog", "你好", "北京", "小猫"]


@torch.no_grad()
def expected_replies(checkpoint: str) -> list[tuple[str, int, str]]:
    """Returns prompts, some with a shared start, each with a length and the greedy text."""
    (model, tokenizer), rng, cases = mindtrain.load(checkpoint), random.Random(0), []
    ends, stems = ChatTemplate(tokenizer).stop_ids, ["", " ".join(rng.choices(WORDS, k=24)) + " "]
    for _ in range(40):
        prompt, new = (
            rng.choice(stems) + " ".join(rng.choices(WORDS, k=rng.randint(1, 12))),
            rng.randint(1, LONGEST),
        )
        ids = start = tokenizer.start_ids + tokenizer.encode(prompt)
        while len(ids) < len(start) + new:
            if (token := int(model(torch.tensor([ids]))[0, -1].argmax())) in ends:
                break
            ids = [*ids, token]
        cases.append(
            (prompt, new, tokenizer.decode(ids)[len(tokenizer.decode(start)) :].rstrip("\ufffd"))
        )
    return cases


def one_request(client: httpx.Client, number: int, cases: list[tuple[str, int, str]]) -> str:
    rng = random.Random(number)
    prompt, new, expected = rng.choice(cases)
    body = {"prompt": prompt, "max_tokens": new, "temperature": 0, "stream": rng.random() < 0.5}
    if number % 10 == 3:
        answer = client.post("/v1/completions", content=rng.choice(MALFORMED))
        return "refused" if answer.status_code in (400, 413) and answer.json()["error"] else "wrong"
    if number % 10 == 7:  # It leaves in the queue, or at its first chunk.
        body |= {"prompt": f"{number} {prompt}", "max_tokens": 200, "ignore_eos": True}
        patience = httpx.Timeout(600, read=rng.choice([0.02, 0.5]))
        with (
            suppress(httpx.ReadTimeout),
            client.stream("POST", "/v1/completions", json=body, timeout=patience) as answer,
        ):
            next(answer.iter_bytes())
        return "abandoned"
    answer = client.post("/v1/completions", json=body).text
    chunks = re.findall(r"^data: (\{.*)", answer, re.M) if body["stream"] else [answer]
    text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
    return "right" if text == expected else "wrong"


def gauge(client: httpx.Client, name: str) -> float:
    return float(re.search(rf"^{name} (.*)", client.get("/metrics").text, re.M)[1])


def soak(checkpoint: str) -> dict:
    cases, outcomes, memory = expected_replies(checkpoint), Counter(), []
    serve = [sys.executable, "-m", "mindtrain", "serve", "--checkpoint", checkpoint]
    with (
        listening(*serve, "--context", "512", "--cache-tokens", "768") as client,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for outcome in pool.map(lambda number: one_request(client, number, cases), range(REQUESTS)):
            outcomes[outcome] += 1
            if outcomes.total() % 100 == 0:
                memory.append(round(gauge(client, "process_resident_memory_bytes") / 2**20))
        time.sleep(2)
        in_use = ("sequences_running", "sequences_waiting", "kv_cache_usage_ratio")
        left = sum(gauge(client, f"mindtrain_{name}") for name in in_use)
        preemptions = gauge(client, "mindtrain_preemptions")
    counts = {name: outcomes[name] for name in ("right", "wrong", "refused", "abandoned")}
    return counts | {
        "left_in_use": left,
        "preemptions": preemptions,
        "MiB after each hundred": memory,
    }


if __name__ == "__main__":
    print(soak(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"))
