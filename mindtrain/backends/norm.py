"""The norm of the gradients, to fp32's precision at any size."""

import torch
from torch import Tensor

_ROW = 4096
_WIDENED_ROWS = 32  # of bf16, at a time


def total_norm(tensors: list[Tensor]) -> Tensor:
    """It stays on the tensors' device.

    On a CPU, torch's norm adds the squares one after another, and the small ones get lost: it is
    2e-4 low for 3M elements, by an amount that depends on how a backend cuts them up. Short rows
    lose nothing and take the same time. A GPU's kernel already adds them in a tree.
    """
    if tensors and not tensors[0].is_cpu and tensors[0].dtype != torch.float32:
        return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).norm()
    if not tensors or not tensors[0].is_cpu:
        return torch.nn.utils.get_total_norm(tensors)
    norms = []
    for tensor in tensors:
        rows, rest = tensor.flatten().tensor_split([tensor.numel() // _ROW * _ROW])
        parts = rows.view(-1, _ROW).split(_WIDENED_ROWS)
        norms += [*(part.float().norm(dim=1) for part in parts), rest.float().norm()[None]]
    return torch.cat(norms).double().norm().float()
