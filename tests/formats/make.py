"""Writes the stored formats as they are today: python -m tests.formats.make NEW_FOLDER

A folder that has been released is never written again.
"""

import os
import sys
from pathlib import Path

import mindtrain
from mindtrain.config.resolve import load_config
from tests.formats.samples import expected_of, finish_folder
from tests.support import write_corpus, write_records

SHAPE = {
    "model": "tiny-moe",
    "hidden_size": 8,
    "num_layers": 1,
    "vocab_size": 300,
    "model.ffn_size": 8,
}
COMMON = {"batch_size": 2, "train_steps": 4, "lr": 0.01, "log_every": 1, "tracker": "none"}
RUNS = {
    "pretrain": (SHAPE | {"optimizer": "muon", "max_seq_len": 16}, "corpus.jsonl"),
    "dpo": (SHAPE | {"objective": "dpo", "lora_rank": 2, "max_seq_len": 64}, "pairs.jsonl"),
}


def main(folder):
    Path(folder).mkdir()
    os.chdir(folder)
    os.environ["MINDTRAIN_CACHE"] = "cache"
    write_corpus(Path("corpus.jsonl"), documents=12)
    pairs = [{"prompt": "a dog " * n, "chosen": "the cat", "rejected": "老师"} for n in range(1, 6)]
    write_records(Path("pairs.jsonl"), pairs)
    expected = {}
    for name, (settings, file) in RUNS.items():
        config = load_config(COMMON | settings | {"tracking.picture": False})
        config = config.changed("data", paths=(file,))  # relative, so that the folder can move
        mindtrain.fit(config.changed("checkpoint", out_dir="whole"))
        mindtrain.fit(config.changed("checkpoint", out_dir=name).changed("train", stop_after=2))
        expected[name] = expected_of(name)
    finish_folder(expected)


if __name__ == "__main__":
    main(sys.argv[1])
