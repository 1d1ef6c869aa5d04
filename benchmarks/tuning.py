"""Held-out loss under other settings: python -m benchmarks.tuning CORPUS SETTINGS...

Each SETTINGS is a YAML mapping over BASE, such as "{optimizer: muon, lr: 0.01, seed: [0, 1, 2]}".
A list stands for one run with each of its values.
"""

import io
import itertools
import statistics
import sys
import tempfile
from contextlib import redirect_stderr
from pathlib import Path

import yaml

import mindtrain
from mindtrain.tracking.metrics_file import read_metrics

BASE = {
    "model": "tiny",
    "max_seq_len": 128,
    "batch_size": 16,
    "train_steps": 200,
    "eval_every": 0,
    "tracker": "none",
    "tracking.picture": False,
}


def train(settings: dict) -> tuple[float, float]:
    """Bits per byte, and the seconds of training at the median step's speed."""
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        result = mindtrain.fit(BASE | settings | {"out_dir": folder})
        speeds = [r["tokens_per_s"] for r in read_metrics(Path(folder)) if "loss" in r]
    return result["val_bpb"], result["tokens"] / statistics.median(speeds)


def main(corpus: str, *grids: str) -> None:
    for grid in map(yaml.safe_load, grids):
        choices = [value if isinstance(value, list) else [value] for value in grid.values()]
        for values in itertools.product(*choices):
            settings = dict(zip(grid, values, strict=True))
            bpb, seconds = train({"data": corpus} | settings)
            print(f"{bpb:.4f} bits per byte {seconds:6.1f} s  {settings}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
