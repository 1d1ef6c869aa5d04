"""Writes checkpoints in bf16 and with a quantized base: python -m tests.formats.make_lean FOLDER

The folder must exist, with a corpus.jsonl. One that has been released is never written again.
"""

import os
import sys

import mindtrain
from mindtrain.config.resolve import load_config
from tests.formats.make_sharded import RECIPE
from tests.formats.samples import expected_of, finish_folder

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
        expected[name] = expected_of(name)
    finish_folder(expected)


if __name__ == "__main__":
    main(sys.argv[1])
