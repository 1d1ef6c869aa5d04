"""The inference engine's log-probabilities against whole passes in fp32 on the CPU."""

import random
import time
from functools import cache, partial

import torch

import mindtrain
from benchmarks.gpu_check.results import Failed, WrongNumbers
from benchmarks.gpu_check.runs import SMALL, new_folder
from mindtrain.generation.config import EngineConfig, SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.loading import Loader, stream_dtype
from mindtrain.generation.request import Request
from mindtrain.interop.sources import open_source

LIMITS = {"fp32": 1e-3, "auto": 0.1}
# In 16 bits, rounding sends a few tokens to another expert, which changes their results outright.
# So a model that uses all its experts is held to the limit at every token, and one that chooses
# at this share of them.
_SHARE_WITHOUT_FLIPS = 0.97
MODELS = {
    "minimind2-small": {"model": "minimind2-small"},
    "tiny-moe": {"model": "tiny-moe"},
    "tiny-moe with all experts": {"model": "tiny-moe", "model.experts_per_token": 4},
}


def cases(device: str) -> dict:
    models = MODELS if device == "cuda" else ("tiny-moe",)
    return {f"{m}, {p}": partial(check, device, m, p) for m in models for p in LIMITS}


@cache
def trained(device: str, model: str) -> str:
    size = {"batch_size": 8, "max_seq_len": 256}
    size = size if device == "cuda" else SMALL | {"vocab_size": 512}
    brief = {"train_steps": 10, "train.eval_rows": 1, "tracker": "none", "tracking.picture": False}
    return mindtrain.fit(
        size | brief | MODELS[model] | {"device": device, "out_dir": new_folder()}
    )["out_dir"]


@torch.no_grad()
def check(device: str, model: str, precision: str) -> str:
    with torch.enable_grad():
        run = trained(device, model)
    (plain, tokenizer), rng = mindtrain.load(run), random.Random(0)
    engine = Engine(
        Loader(device, precision).load(open_source(run)), tokenizer, EngineConfig(context=512)
    )
    stem = rng.choices(range(tokenizer.vocab_size), k=40)
    requests = [
        Request(stem + stem[n::-1], SamplingConfig(8 * n, seed=n, ignore_eos=True), logprobs=0)
        for n in range(1, 17)
    ]
    list(engine.run(requests))  # It records the graphs.
    began, made = time.perf_counter(), list(engine.run(requests))
    speed, errors = sum(len(one.ids) for one in made) / (time.perf_counter() - began), []
    for one in made:
        logprobs = plain(torch.tensor([one.tokens]))[0, one.prompt_length - 1 :].log_softmax(-1)
        errors += [
            abs(score.logprob - logprobs[i, score.token].item())
            for i, score in enumerate(one.scores)
        ]
    may_flip = model == "tiny-moe" and stream_dtype(engine.model) != torch.float32
    share, limit = _SHARE_WITHOUT_FLIPS if may_flip else 1.0, LIMITS[precision]
    error = torch.tensor(errors).quantile(share).item()
    found = f"{share:.0%} of the errors are within {error:.1e} (limit {limit:g})"
    found += f"; {speed:,.0f} tokens/s"
    if not error <= limit:
        raise WrongNumbers(found)
    if device == "cuda" and not engine.runner.uses_graphs:
        raise Failed(f"It used no CUDA graphs. {found}")
    return found
