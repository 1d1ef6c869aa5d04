"""Expanding a quantized matrix in one launch, with no temporaries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mindtrain.kernels.quantized import Quantized, nf4_levels

_BLOCK = 1024


def dequantize(matrix: Quantized, dtype: torch.dtype) -> Tensor:
    codes, scales = matrix.codes.contiguous(), matrix.scales.contiguous()
    result = codes.new_empty(matrix.shape, dtype=dtype)
    _dequantize[(triton.cdiv(result.numel(), _BLOCK),)](
        *(codes, scales, nf4_levels(codes.device), result, result.numel()),
        PER_SCALE=result.numel() // scales.numel(),
        IS_NF4=matrix.is_nf4,
        BLOCK=_BLOCK,
    )
    return result


@triton.jit
def _dequantize(
    codes: tl.tensor,
    scales: tl.tensor,
    levels: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    PER_SCALE: tl.constexpr,
    IS_NF4: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    if IS_NF4:
        pair = tl.load(codes + at // 2, inside, other=0).to(tl.int32)
        value = tl.load(levels + tl.where(at % 2 == 0, pair >> 4, pair & 15))
    else:
        value = tl.load(codes + at, inside, other=0).to(tl.float32)
    scale = tl.load(scales + at // PER_SCALE, inside, other=0.0).to(tl.float32)
    tl.store(result + at, value * scale, inside)
