"""Writes checkpoints in bf16 and with a quantized base: python -m tests.formats.make_lean FOLDER

The folder must exist, with a corpus.jsonl. One that has been released is never written again.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch

import mindtrain
from mindtrain.config.resolve import load_config
from tests.formats.make_sharded import RECIPE
from tests.support import series

SHAPE = {"model": "tiny", "hidden_size": 16, "precision": "fp32"}
RUNS = {
    "bf16": {"param_dtype": "bf16", "optimizer": "adamw8bit", "lr": 1e-4},
    "qlora": {"lora_rank": 2, "quantize_base": "nf4"},
}


def main(folder):
    os.chdir(folder)
    os.environ["MINDTRAIN_CACHE"] = "cache"
    expected = {}
    for name, settings in RUNS.items():
        config = load_config(RECIPE | SHAPE | settings).changed("data", paths=("corpus.jsonl",))
        mindtrain.fit(config.changed("checkpoint", out_dir="whole"))
        mindtrain.fit(config.changed("checkpoint", out_dir=name).changed("train", stop_after=2))
        logits = mindtrain.load(name)[0](torch.arange(6)[None])[0, -1, :8]
        expected[name] = {"losses": series("whole", "loss"), "logits": logits.tolist()}
        shutil.rmtree("whole")
    shutil.rmtree("cache/tokenizers")
    for lock in (*Path().rglob("*.lock"), *Path().rglob(".mindtrain-run")):
        lock.unlink()
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
