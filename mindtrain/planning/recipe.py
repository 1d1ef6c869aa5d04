"""The rules that give the tuned family its length, batch and rates. This imports no torch.

They are fitted on runs of a few minutes, and meet nanochat's published ones at GPT-2's size.
docs/recipe.md has the experiments.
"""

import bisect
import math
from typing import Any

from mindtrain.model.config import ModelConfig

TOKENS_PER_PARAMETER = 12  # of the blocks
EASY_REPEATS = 4  # So many passes over a text are almost as good as new text.
MOST_REPEATS = 16
MOST_PARAMETERS_PER_TOKEN = 4  # of the blocks, for each token of the text
MICRO_BATCH_TOKENS = 2**14
BYTES_PER_VOCABULARY_ENTRY = 400
_FEWEST_STEPS = 200  # A shorter run is better off with a smaller batch.
_NARROW_WIDTH, _NARROW_RATE = 64, 0.018  # At depth 3, prose gained nothing from more than 0.01.
_ROW_LENGTHS = {1: 128, 5: 256, 6: 512, 8: 1024, 16: 2048}  # from each depth on


def suited_tokens(model: ModelConfig) -> int:
    return TOKENS_PER_PARAMETER * model.block_parameters


def best_tokens_per_parameter(model: ModelConfig) -> float:
    """This is for a given time. Where the head takes most of that, larger blocks cost little."""
    blocks = model.block_parameters
    head = model.vocab_size * model.hidden_size
    return TOKENS_PER_PARAMETER * math.sqrt(blocks / (blocks + head))


def largest_vocabulary(text_bytes: int) -> int:
    """In a larger one, most tokens would be too rare in this text to be learned."""
    return max(512, text_bytes // BYTES_PER_VOCABULARY_ENTRY // 1024 * 1024)


def row_length(model: ModelConfig) -> int:
    depths = list(_ROW_LENGTHS)
    length = _ROW_LENGTHS[depths[bisect.bisect_right(depths, model.num_layers) - 1]]
    return min(length, model.max_positions)


def batch_tokens(tokens: float) -> float:
    """Below the least, a step's fixed costs outweigh what more steps give."""
    least = min(2048, max(1024, tokens / _FEWEST_STEPS))
    return max(least, min(1024 * (tokens / 1e6) ** 0.8, 2**19 * (tokens / 1.2e9) ** 0.383))


def round_rows(rows: float) -> int:
    """Returns a power of two or three times one, which devices and micro-batches divide well."""
    power = 2 ** max(0, math.floor(math.log2(rows)))
    return min((power, power * 3 // 2, power * 2), key=lambda count: abs(math.log(count / rows)))


def muon_rate(model: ModelConfig, tokens: float, tokens_per_step: int) -> float:
    """With a batch that the user has set, it follows the square root of the change."""
    change = min(2.0, max(0.25, math.sqrt(tokens_per_step / batch_tokens(tokens))))
    width = model.hidden_size
    rate = _NARROW_RATE if width <= _NARROW_WIDTH else min(0.01, 0.1 / math.sqrt(width))
    return _two_digits(rate * change)


def optimizer_settings(model: ModelConfig, steps: int) -> dict[str, Any]:
    is_small = model.hidden_size < 512
    return {
        "optim.name": "muon",
        "optim.schedule": "wsd",
        "optim.warmup_steps": min(200, steps // 50),
        "optim.decay_fraction": 0.65,
        "optim.min_lr": 0.0,
        "optim.beta1": 0.7 if is_small else 0.8,
        "optim.beta2": 0.99 if is_small else 0.95,
        "optim.muon_momentum": 0.9 if is_small else 0.95,
        "optim.muon_steps": 3 if is_small else 5,
        "optim.embedding_lr_scale": 5.0,
    }


def regularisation(lr: float, steps: int, repeats: float) -> dict[str, Any]:
    """Weight decay is set by how often it would wear a weight down to 1/e in the whole run."""
    of_blocks, of_tables = max(1.0, 0.55 * repeats), max(0.2, 2.2 * (repeats - 1))
    return {
        "optim.weight_decay": _two_digits(min(1.0, of_blocks / (lr * steps))),
        "optim.embedding_weight_decay": _two_digits(min(2.0, of_tables / (lr * steps))),
        "data.shift_rows": True,
    }


def _two_digits(value: float) -> float:
    return float(f"{value:.2g}")
