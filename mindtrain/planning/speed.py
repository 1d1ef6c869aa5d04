"""How long a step takes, for choosing among models that have not been timed."""

import time
from typing import NamedTuple

import torch

from mindtrain.backends.devices import DTYPES, card_name
from mindtrain.model.spec import ModelSpec
from mindtrain.planning.cards import UTILISATION, recognise_card

# At this width, a step spends as long outside its matrix products as in them.
_HALF_EFFICIENT_WIDTH = 90
_PROBE_SECONDS = 0.05
_LAUNCHES_OUTSIDE_THE_BLOCKS = 3  # as many as so many blocks have


class Timing(NamedTuple):
    seconds: float  # of a step
    # However few its rows, a step on a GPU takes as long as the host needs to launch its kernels.
    floor: float = 0.0

    @property
    def waits_for_host(self) -> bool:
        return self.seconds < 1.3 * self.floor


def launch_work(blocks: int) -> int:
    """It is in proportion to a step's floor."""
    return blocks + _LAUNCHES_OUTSIDE_THE_BLOCKS


def work_per_token(spec: ModelSpec, length: int) -> float:
    """Returns the operations of matrix products that would take as long as training on a token."""
    flops = spec.flops_per_token(length) or 6 * spec.count_parameters()
    return flops * (1 + _HALF_EFFICIENT_WIDTH / spec.embedding_shape[-1])


def guess_rate(device: torch.device, precision: str) -> float:
    """Returns the work that this device is likely to do in a second."""
    if card := recognise_card(card_name(device)):
        return UTILISATION[True] * card.flops(precision)
    size = 512 if device.type == "cpu" else 2048
    matrix = torch.ones(size, size, dtype=DTYPES[precision], device=device)
    best, began = 0.0, time.perf_counter()
    for attempt in range(100):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
        if attempt > 1 and time.perf_counter() - began > _PROBE_SECONDS:
            break
    return (0.7 if device.type == "cpu" else 0.5) * best
