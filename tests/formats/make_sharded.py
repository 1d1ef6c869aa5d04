"""Writes a checkpoint of shards: torchrun --nproc_per_node 2 -m tests.formats.make_sharded FOLDER

The folder must exist, with a corpus.jsonl. One that has been released is never written again.
"""

import os
import sys

import mindtrain
from mindtrain.config.resolve import load_config
from tests.formats.samples import expected_of, finish_folder

RECIPE = {"model": "tiny-moe", "hidden_size": 8, "num_layers": 1, "vocab_size": 300}
RECIPE |= {"model.ffn_size": 8, "max_seq_len": 16, "batch_size": 1, "train_steps": 4, "lr": 0.01}
RECIPE |= {"log_every": 1, "tracker": "none", "tracking.picture": False}


def main(folder):
    os.chdir(folder)
    os.environ["MINDTRAIN_CACHE"] = "cache"
    config = load_config(RECIPE).changed("data", paths=("corpus.jsonl",))  # so that it can move
    mindtrain.fit(config.changed("checkpoint", out_dir="whole"))
    mindtrain.fit(config.changed("checkpoint", out_dir="pretrain").changed("train", stop_after=2))
    if os.environ["RANK"] != "0":
        return
    finish_folder({"pretrain": expected_of("pretrain")})


if __name__ == "__main__":
    main(sys.argv[1])
