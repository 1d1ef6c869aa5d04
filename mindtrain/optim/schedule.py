"""The learning rate as a pure function of the step."""

import math

from mindtrain.optim.config import OptimConfig


def warmup_steps(config: OptimConfig, total_steps: int) -> int:
    return min(2000, total_steps // 20) if config.warmup_steps is None else config.warmup_steps


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """Steps count from 1. The last warm-up step is at the peak, and the last step at the floor."""
    warmup = max(1, warmup_steps(config, total_steps))
    if step <= warmup:
        return config.lr * step / warmup
    if config.schedule == "cosine":
        height = (1 + math.cos(math.pi * (step - warmup) / (total_steps - warmup))) / 2
    else:
        decay_steps = min(config.decay_fraction * total_steps, total_steps - warmup)
        height = min(1.0, (total_steps - step) / decay_steps)
    floor = config.lr / 10 if config.min_lr is None else config.min_lr
    return floor + (config.lr - floor) * height
