"""The angles of rotary position embedding."""

import math

import torch
from torch import Tensor

from mindtrain.model.config import ModelConfig

# YaRN leaves alone what turns this often within the original length, and stretches what turns once.
_FAST_TURNS, _SLOW_TURNS = 32, 1


def rope_table(positions: Tensor, config: ModelConfig) -> Tensor:
    """Cosines and sines, [2, *positions.shape, 1, head_width / 2].

    Computed at each call and never a buffer, so that no backend can cast it below fp32.
    """
    pairs = torch.arange(config.head_width // 2, device=positions.device).float()
    frequencies = 1.0 / config.rope_base ** (2 * pairs / config.head_width)
    if config.rope_scaling:
        first = max(0, math.floor(_pair_that_turns(_FAST_TURNS, config)))
        last = min(config.head_width - 1, math.ceil(_pair_that_turns(_SLOW_TURNS, config)))
        stretched = ((pairs - first) / (last - first or 0.001)).clamp(0, 1)
        frequencies = frequencies.lerp(frequencies / config.rope_scaling, stretched)
    angles = positions.float()[..., None, None] * frequencies
    table = torch.stack((angles.cos(), angles.sin()))
    return table * (1 + 0.1 * math.log(config.rope_scaling)) if config.rope_scaling else table


def _pair_that_turns(turns: int, config: ModelConfig) -> float:
    assert config.rope_original_length
    period = config.rope_original_length / turns
    return config.head_width / 2 * math.log(period / (2 * math.pi), config.rope_base)
