"""Sums in bf16 that lose no small term."""

from torch import Tensor

from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.rounding import Noise, rounded


def add_rounded(total: Tensor, addend: Tensor, key: int, kernels: Kernels) -> None:
    """total += addend, for a contiguous total in bf16. A NaN stays one."""
    total, addend = total.view(-1), addend.reshape(-1)
    if kernels.rounding == "triton":
        from mindtrain.kernels.triton import rounding

        rounding.add(total, addend.contiguous(), Noise(key))
        return
    for start in range(0, len(total), kernels.piece):
        part = slice(start, start + kernels.piece)
        exact = total[part].float().add_(addend[part])
        # CUDA's NaN has all bits set, so the noise would carry it over into a zero.
        total[part] = rounded(exact, Noise(key, start).draw(exact)).add_(exact.mul_(0))
