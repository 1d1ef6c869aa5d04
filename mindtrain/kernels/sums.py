"""Sums in bf16 that lose no small term."""

from collections.abc import Callable, MutableMapping
from typing import cast

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.rounding import Noise, pieces, rounded

# A kernel may write straight to the `.grad` of these parameters, and then gives autograd None. That
# spares a second gradient. Each comes with the source of its terms' keys, which says no with None.
SUMMED_IN_PLACE = cast(MutableMapping[Tensor, Callable[[], int | None]], WeakIdKeyDictionary())


def gradient_of(
    weight: Tensor, blank: Callable[[Tensor], Tensor], add: Callable[[Tensor, int | None], None]
) -> Tensor | None:
    """Returns what autograd gets. `add` takes a total and a key, which is None for a new total."""
    key = SUMMED_IN_PLACE[weight]() if weight in SUMMED_IN_PLACE else None
    if key is not None and weight.grad is not None:
        add(weight.grad, key)
        return None
    total = blank(weight)
    add(total, None)
    if key is None:
        return total
    weight.grad = total  # so that a tied table's other use finds it
    return None


def add_rounded(total: Tensor, addend: Tensor, key: int, kernels: Kernels) -> None:
    """total += addend, for a contiguous total in bf16. A NaN stays one."""
    total, addend = total.view(-1), addend.reshape(-1)
    if kernels.rounding == "triton":
        from mindtrain.kernels.triton import rounding

        rounding.add(total, addend.contiguous(), Noise(key))
        return
    for part in pieces(0, len(total), kernels.piece):
        exact = total[part].float().add_(addend[part])
        # CUDA's NaN has all bits set, so the noise would carry it over into a zero.
        total[part] = rounded(exact, Noise(key, part.start).draw(exact)).add_(exact.mul_(0))
