"""Recomputing several blocks at once under ZeRO-3.

The last block of a segment is in its backward pass when the segment runs again, and its forward
hook would release the weights that the backward pass has just gathered.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint

from mindtrain.model.gpt import GPT

_HOLDER = -1  # in place of a module's id


def checkpoint_segment(model: GPT, function: Callable[..., Any], *inputs: Any) -> Any:
    def holding_what_is_in_use(*inputs: Any) -> Any:
        users = [p.ds_active_sub_modules for p in model.blocks.parameters()]  # type: ignore[attr-defined]
        held = [(active, set(active)) for active in users if active]
        for active, _ in held:
            active.add(_HOLDER)
        try:
            return function(*inputs)
        finally:
            for active, before in held:
                active.remove(_HOLDER)
                active.update(before)

    return checkpoint(holding_what_is_in_use, *inputs, use_reentrant=False, early_stop=False)
