"""How many rows make a step, and how many steps a run."""

import math

from mindtrain.checkpoint.manifest import Manifest, Position
from mindtrain.config.schema import Config, TrainConfig
from mindtrain.console import say

_DEFAULT_BATCH_SIZE = 8


def settle_global_batch(config: Config, devices: int, resumed: Manifest | None = None) -> Config:
    """Fixes the global batch. A resumed run keeps its own, unless another is given outright."""
    train = config.train
    asked = train.batch_size or _DEFAULT_BATCH_SIZE
    implied = asked * (train.grad_accum or 1) * devices
    saved = resumed.settings["train"]["global_batch"] if resumed else None
    rows = train.global_batch or saved or implied
    moved = resumed is not None and resumed.devices != devices and rows == saved
    batch_size = min(asked, math.ceil(rows / devices))
    config = config.changed("train", batch_size=batch_size, grad_accum=None, global_batch=rows)
    if (
        (train.grad_accum and rows != implied)
        or batch_size != (train.batch_size or batch_size)
        or moved
    ):
        say(
            f"Keeping the global batch of {rows} rows: batch size {batch_size}, accumulation "
            f"{math.ceil(rows / (batch_size * devices))}, on {devices} device(s). "
            "--global-batch changes it."
        )
    return config


def global_batch(train: TrainConfig) -> int:
    assert train.global_batch, "settle_global_batch comes first"
    return train.global_batch


def micro_batch(train: TrainConfig) -> int:
    assert train.batch_size, "settle_global_batch comes first"
    return train.batch_size


def total_steps(train: TrainConfig, rows: int, start: Position) -> int:
    if train.steps:
        return train.steps
    rows_left = math.ceil((train.epochs or 1) * rows) - start.cursor
    return start.step + max(0, math.ceil(rows_left / global_batch(train)))
