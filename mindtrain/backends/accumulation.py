"""Adding up gradients in bf16. Rounded to the nearest, a sum stops growing at 256 terms."""

import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.sums import SUMMED_IN_PLACE, add_rounded
from mindtrain.seeds import derive_seed


class RoundedSums:
    def __init__(self, kernels: Kernels, rank: int) -> None:
        self._kernels, self._rank, self._seed = kernels, rank, 0
        self._terms = Counter[str]()
        self._is_paused = False

    def begin_step(self, seed: int) -> None:
        self._seed, self._terms = seed, Counter()

    def add(self, name: str, total: Tensor | None, gradient: Tensor) -> Tensor:
        """Returns the sum, which is `total` itself if there is one."""
        if total is None:
            self._terms[name] = 0  # A second pass over a block then rounds as the first did.
            return gradient
        add_rounded(total, gradient, self._next_key(name), self._kernels)
        return total

    def _next_key(self, name: str) -> int:
        self._terms[name] += 1
        return derive_seed(self._seed, "gradient", name, self._terms[name], self._rank)

    def _key_for_kernel(self, name: str) -> int | None:
        return None if self._is_paused else self._next_key(name)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """An objective may call `torch.autograd.grad`, which must leave every `.grad` alone."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def take_over(self, parameters: Mapping[str, Tensor], in_kernels: bool = True) -> None:
        """Adds to each `.grad` before autograd does, which then adds zero."""
        for name, parameter in parameters.items():
            if parameter.requires_grad:
                if in_kernels:
                    SUMMED_IN_PLACE[parameter] = partial(self._key_for_kernel, name)
                parameter.register_hook(
                    partial(self._before_autograd, name, weakref.ref(parameter))
                )

    def _before_autograd(
        self, name: str, parameter: weakref.ref, gradient: Tensor | None
    ) -> Tensor | None:
        total = getattr(parameter(), "grad", None)
        if gradient is None or self._is_paused or self.add(name, total, gradient) is gradient:
            return gradient
        return torch.zeros((), dtype=gradient.dtype, device=gradient.device).expand_as(gradient)
