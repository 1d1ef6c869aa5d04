"""bf16 matrix products for a CPU that has none, so that bf16 training can be measured there.

On such a CPU torch's own are up to 100 times slower than fp32. These take and return bf16 and
multiply in fp32, as the hardware would, so a trainer keeps its real casts and tensor sizes.
They serve the memory benchmarks, on both sides. Speed beside a peer is never measured with them:
torch's attention would still be emulated, and ours not.
"""

import warnings

import torch

_BLOCK = 512  # rows and inner columns at a time, to keep the fp32 copies out of the peak memory
_library = torch.library.Library("aten", "IMPL")


def is_needed() -> bool:
    features = torch.cpu.get_capabilities()
    fast = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return not (fast or torch.cuda.is_available())


def _product(a, b, out=None):
    out = a.new_empty(a.shape[0], b.shape[1]) if out is None else out.resize_(len(a), b.shape[1])
    for row in range(0, len(a), _BLOCK):
        rows = slice(row, row + _BLOCK)
        total = torch.zeros(out[rows].shape, dtype=torch.float32)
        for start in range(0, len(b), _BLOCK):
            inner = slice(start, start + _BLOCK)
            total.addmm_(a[rows, inner].float(), b[inner].float())
        out[rows] = total
    return out


def _product_plus(bias, a, b, beta=1, alpha=1, out=None):
    product = _product(a, b, out)
    return (product if alpha == 1 else product.mul_(alpha)).add_(bias, alpha=beta)


def _override(name, replacement):
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *args, **kwargs):
        if args[0].dtype == torch.bfloat16:
            return replacement(*args, **kwargs)
        return original.call_boxed(keys, *args, **kwargs)

    _library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)


def install() -> None:
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
        _override("mm", _product)
        _override("mm.out", _product)
        _override("addmm", _product_plus)
        _override("addmm.out", _product_plus)
