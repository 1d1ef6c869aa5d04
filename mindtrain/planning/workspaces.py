"""What libraries allocate beside their results, which a trace cannot see."""

from torch import Tensor

from mindtrain.kernels import cpu_attention
from mindtrain.kernels.hardware import Hardware

MIB = 2**20
# Variable-length flash attention pads every document by this many tokens in its backward pass.
_FLASH_PADDING = 128
_SHORT_DOCUMENT = 64  # the mean length in a packed row that a plan allows for
_MOST_MULTIPROCESSORS = 148


def cublas_workspace(hardware: Hardware) -> int:
    """torch keeps one for the forward pass's thread, and one for the backward pass's."""
    if not hardware.is_cuda:
        return 0
    return 2 * (32 * MIB if hardware.is_at_least(9) else 8 * MIB + 2**17)


def attention_workspace(q: Tensor, k: Tensor, hardware: Hardware, deterministic: bool) -> int:
    """In the backward pass. q: [rows, heads, length, width], or [tokens, heads, width]."""
    if hardware.device_type == "cpu":
        return cpu_attention.workspace_bytes(q, k)
    # The queries' gradient in fp32, and with grouped queries, the other two for every head.
    accumulator, is_packed = 4 * q.numel(), q.dim() == 3
    if is_packed:
        accumulator *= 1 + _FLASH_PADDING // _SHORT_DOCUMENT
    if deterministic and q.itemsize == 2:  # then a copy for each group of multiprocessors
        sequences = max(1, len(q) // _SHORT_DOCUMENT) if is_packed else len(q)
        accumulator *= -(-_MOST_MULTIPROCESSORS // (sequences * q.shape[1]))
    return accumulator + (2 * q.nbytes if k.numel() < q.numel() else 0)
