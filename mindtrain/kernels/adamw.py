"""AdamW's update of one flat piece, in fp32, whatever its weights and moments are stored in."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from mindtrain.kernels import ao
from mindtrain.kernels.rounding import rounded

BLOCK = 256  # 8-bit values that share a scale
_HIGH_BITS = 18  # The values that share so many are closer together than any two midpoints.
TEMPORARY_BYTES = {"coded": 40, "plain": 32}  # for each element of a piece


class Step(NamedTuple):
    skip: Tensor  # This device scalar is not zero when the step must change nothing.
    corrections: Tensor  # This device tensor holds 1 - beta ** step for each moment.
    lr: float | Tensor
    weight_decay: float
    beta1: float
    beta2: float
    eps: float


class Codebook(NamedTuple):
    levels: Tensor  # [256]: the value of each code, in ascending order
    midpoints: Tensor  # [256]: from here on, the next code is nearer
    lowest: Tensor  # the lowest code that a value can have, by the high bits of its fp32 form

    def nearest(self, values: Tensor) -> Tensor:
        """Two lookups are ten times as fast as torchao's binary search."""
        flat = values.flatten()
        high_bits = (flat.view(torch.int32) >> 32 - _HIGH_BITS) & 2**_HIGH_BITS - 1
        codes = self.lowest.index_select(0, high_bits)
        return codes.add_(flat >= self.midpoints.index_select(0, codes)).view(values.shape)


class Coded(NamedTuple):
    """A moment in torchao's 8-bit format."""

    codes: Tensor  # uint8 [blocks, BLOCK]
    scales: Tensor  # [blocks]: the largest magnitude in each
    book: Codebook

    def values(self) -> Tensor:
        levels = self.book.levels.index_select(0, self.codes.flatten().int())
        return (levels.view(-1, BLOCK) * self.scales[:, None]).flatten()

    def store(self, values: Tensor, lowest_code: int, scales: Tensor | None = None) -> None:
        blocks = values.view(-1, BLOCK)
        self.scales.copy_(blocks.abs().amax(dim=1).clamp(min=1e-12) if scales is None else scales)
        unit = blocks / self.scales.clamp(min=1e-12)[:, None]
        self.codes.copy_(self.book.nearest(unit).clamp_(min=lowest_code))


Moment = Tensor | Coded
# A small gradient's square rounds to zero long before the gradient does. The next update would then
# divide by almost nothing, and be hundreds of times too large.
LOWEST_CODES = (0, 1)


@functools.cache
def codebook(is_signed: bool, device: torch.device) -> Codebook:
    ao.import_quietly()
    from torchao.optim.quant_utils import create_dynamic_map

    levels = torch.tensor(create_dynamic_map(signed=is_signed))
    midpoints = torch.cat(((levels[:-1] + levels[1:]) / 2, torch.tensor([torch.inf])))
    starts = (torch.arange(2**_HIGH_BITS) << 32 - _HIGH_BITS).int()
    ends = torch.stack((starts, starts | 2 ** (32 - _HIGH_BITS) - 1)).view(torch.float32)
    lowest = torch.bucketize(ends.nan_to_num().amin(dim=0), midpoints, out_int32=True, right=True)
    return Codebook(*(table.to(device) for table in (levels, midpoints, lowest)))


def update(
    weight: Tensor, grad: Tensor, first: Moment, second: Moment, step: Step, draws: Tensor | None
) -> None:
    """With `draws`, the weights are rounded to bf16 stochastically. It ignores `step.skip`."""
    grad = grad.float()
    mean = _advance(first, grad, 1 - step.beta1, LOWEST_CODES[0], draws)
    square = _advance(second, grad.square(), 1 - step.beta2, LOWEST_CODES[1], draws)
    spread = square.div_(step.corrections[1]).sqrt_().add_(step.eps)
    change = mean.div_(spread).div_(step.corrections[0]).add_(weight, alpha=step.weight_decay)
    weight.copy_(rounded(change.mul_(-step.lr).add_(weight), draws))


def _advance(
    stored: Moment, target: Tensor, rate: float, lowest_code: int, draws: Tensor | None
) -> Tensor:
    """Moves a moment toward `target` and stores it. Returns it as it was before rounding."""
    if isinstance(stored, Coded):
        moment = stored.values().lerp_(target, rate)
        stored.store(moment, lowest_code)
    else:
        moment = stored.float().lerp(target, rate)
        stored.copy_(rounded(moment, draws if stored.dtype == torch.bfloat16 else None))
    return moment
