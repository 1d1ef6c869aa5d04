"""Decoding beside transformers, and the memory of `eval`: python -m benchmarks.decoding"""

import json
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
from benchmarks.peers import DEVICE, memory, transformers_model
from benchmarks.trainers import shape_of
from mindtrain.checkpoint.reading import ModelSource
from mindtrain.cli.main import main as command
from mindtrain.data.sources.sample import sample_files
from mindtrain.data.storage.cache import cache_root
from mindtrain.generation.config import EngineConfig, SamplingConfig
from mindtrain.generation.engine import Engine
from mindtrain.generation.loading import Loader
from mindtrain.generation.request import Request
from mindtrain.model.presets import from_preset

PRESET, PROMPT, NEW, ROUNDS = "minimind2-small", 32, 128, 5


class Untrained(ModelSource):
    model_config = from_preset(PRESET)

    def weight(self, name, shape):
        return self.spec.initial_weights(0)(name, shape)

    def tokenizer(self, given=None):
        raise NotImplementedError


def decoding(tokenizer, rows: int) -> None:
    ours = Loader(str(DEVICE), "fp32").load(Untrained())
    theirs = transformers_model(SimpleNamespace(**shape_of(PRESET))).to(DEVICE).eval()
    ids = torch.randint(5, tokenizer.vocab_size, (rows, PROMPT), device=DEVICE)
    greedy = SamplingConfig(max_new_tokens=NEW, temperature=0, ignore_eos=True)
    sizes, requests = EngineConfig(rows, PROMPT + NEW), [Request(p, greedy) for p in ids.tolist()]
    options = {"max_new_tokens": NEW, "do_sample": False, "use_cache": True, "eos_token_id": None}
    runs = {
        "mindtrain": lambda: sum(len(c.ids) for c in Engine(ours, tokenizer, sizes).run(requests)),
        "transformers": lambda: theirs.generate(ids, **options)[:, PROMPT:].numel(),
    }
    speeds = {name: [] for name in runs}
    for warm_up in runs.values():
        warm_up()
    for name in alternating(runs, ROUNDS):
        began = time.perf_counter()
        speeds[name].append(runs[name]() / (time.perf_counter() - began))
    both = ", ".join(f"{name} {median_and_spread(values)}" for name, values in speeds.items())
    print(f"{rows} prompt(s), tokens/s: {both}; ratio {ratio_and_spread(*speeds.values())}")


def main() -> None:
    print(f"{machine()}\n{PRESET} in fp32, greedy, {NEW} tokens after {PROMPT}")
    with tempfile.TemporaryDirectory() as folder:
        run, text = f"{folder}/run", sample_files("python", cache_root(None))[0].read_bytes()
        small = {"model": "tiny", "hidden_size": 16, "num_layers": 1, "max_seq_len": 64}
        mindtrain.fit(
            small | {"vocab_size": 512, "train_steps": 1, "tracker": "none", "out_dir": run}
        )
        for rows in (1, 8):
            decoding(mindtrain.load(run)[1], rows)
        for copies in (2, 16):
            file = Path(folder, f"{copies}{sample_files('python', cache_root(None))[0].suffix}")
            file.write_bytes(text * copies)
            words = [
                "--checkpoint",
                run,
                "--data",
                str(file),
                "--data.cache_dir",
                f"{folder}/cache",
            ]
            peak = in_fresh_process("benchmarks.decoding", {"words": words})["peak"]
            print(f"eval on {file.stat().st_size / 1e6:.0f} MB: {peak / 2**20:.0f} MiB")


if __name__ == "__main__" and sys.argv[1:]:
    assert command(["eval", "--batch-size", "64", *json.loads(sys.argv[1])["words"]]) == 0
    print(json.dumps({"peak": memory("VmHWM")}))
elif __name__ == "__main__":
    main()
