"""Frozen matrices in 4 or 8 bits. torchao makes the codes, and reading them needs only torch.

- `nf4` is QLoRA's format: 16 levels, two codes to a byte with the first in the high half, and a
  scale for every 64 values of a row.
- `int8` has the levels -127 to 127, and a scale for each row.

Both are plain tensors whose rows are the matrix's, so FSDP and checkpoints cut them like any other.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mindtrain.kernels import ao

# Quantiles of the normal distribution, scaled to [-1, 1] (Dettmers et al., 2023).
NF4_LEVELS = (
    *(-1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0),
)
_NF4_BLOCK = 64
_QUANTIZED_AT_A_TIME = {"cpu": 2**16, "cuda": 2**20}  # torchao takes 130 bytes for each


@dataclass(frozen=True)
class Quantized:
    codes: Tensor  # uint8 [..., rows, columns / 2] for nf4, and int8 [..., rows, columns]
    scales: Tensor  # [..., rows, blocks]

    @classmethod
    def empty(cls, shape: torch.Size, kind: str, device: torch.device | str) -> "Quantized":
        *rows, columns = shape
        is_nf4 = kind == "nf4"
        blocks = columns // math.gcd(columns, _NF4_BLOCK) if is_nf4 else 1
        dtype = torch.uint8 if is_nf4 else torch.int8
        codes = torch.empty(*rows, columns // 2 if is_nf4 else columns, dtype=dtype, device=device)
        return cls(codes, torch.empty(*rows, blocks, dtype=torch.bfloat16, device=device))

    @property
    def is_nf4(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def shape(self) -> torch.Size:
        *rows, columns = self.codes.shape
        return torch.Size((*rows, 2 * columns if self.is_nf4 else columns))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        return Quantized(self.codes[rows], self.scales[rows])

    def to(self, dtype: torch.dtype) -> Tensor:
        """Returns the whole matrix."""
        values = _nf4_values(self.codes) if self.is_nf4 else self.codes.float()
        blocks = values.view(*self.scales.shape, -1).mul_(self.scales[..., None].float())
        return blocks.view(self.shape).to(dtype)


def _nf4_values(codes: Tensor) -> Tensor:
    if type(codes) is Tensor and not torch.compiler.is_compiling():
        # A byte's two fp32 values are looked up as one int64, which is several times faster.
        return _nf4_pairs(codes.device).index_select(0, codes.flatten().int()).view(torch.float32)
    levels = torch.tensor(NF4_LEVELS, device=codes.device)
    return levels[torch.stack((codes >> 4, codes & 15), dim=-1).int()]


@functools.cache
def nf4_levels(device: torch.device) -> Tensor:
    return torch.tensor(NF4_LEVELS, device=device)


@functools.cache
def _nf4_pairs(device: torch.device) -> Tensor:
    return torch.cartesian_prod(nf4_levels(device), nf4_levels(device)).view(torch.int64)[:, 0]


def quantize(matrix: Tensor, kind: str, device: torch.device) -> Quantized:
    """Takes and returns tensors on the CPU, and works on `device`, some rows at a time."""
    ao.import_quietly()
    from torchao.quantization import quantize_affine
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import NF4Tensor

    result, columns = Quantized.empty(matrix.shape, kind, "cpu"), matrix.shape[-1]
    rows = max(1, _QUANTIZED_AT_A_TIME.get(device.type, 2**20) // columns)
    tensors = (t.flatten(0, -2).split(rows) for t in (matrix, result.codes, result.scales))
    for part, codes, scales in zip(*tensors, strict=True):
        blocks = part.to(device, torch.float32).reshape(scales.numel(), -1)
        largest = blocks.abs().amax(dim=1)
        if kind == "nf4":
            made = NF4Tensor.convert_to_norm_float_weight(blocks, *blocks.shape, nf4_levels(device))
        else:  # The scale is rounded first, so that the codes make up for that.
            largest = (largest / 127).clamp(min=1e-30).bfloat16().float()
            zero = torch.zeros_like(largest)
            made = quantize_affine(blocks, (1, columns), largest, zero, torch.int8, -127, 127)
        codes.copy_(made.view(codes.shape))
        scales.copy_(largest.view(scales.shape))
    return result
