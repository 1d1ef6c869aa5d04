"""Python's numbers as a tensor on a device, for the engine, which sends some in every pass."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def upload(values: Sequence[object], device: torch.device, dtype: type = np.int64) -> Tensor:
    """Unlike `torch.tensor`, it does not wait for a card's earlier work, and is quick on lists."""
    tensor = torch.from_numpy(np.array(values, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
