"""Tries each fast kernel beside its reference on the device, before a run relies on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from mindtrain.data.loading.batch import sequence_bounds
from mindtrain.kernels import adamw
from mindtrain.kernels.attention import Documents, attend, make_context
from mindtrain.kernels.choice import REFERENCE, REFERENCES, Kernels, Workload, choose_kernels
from mindtrain.kernels.grouped import group_ends, grouped_linear
from mindtrain.kernels.hardware import Hardware
from mindtrain.kernels.linear import block_linear
from mindtrain.kernels.loss import HeadInputs, cross_entropy_sum
from mindtrain.kernels.newton_schulz import orthogonalise
from mindtrain.kernels.norm import rms_norm
from mindtrain.kernels.paged import KVCache, Span, blocks_for
from mindtrain.kernels.quantized import Quantized
from mindtrain.kernels.rope import rotate
from mindtrain.kernels.rounding import Noise
from mindtrain.kernels.router import fp32_matmul
from mindtrain.kernels.stored import stored_linear
from mindtrain.kernels.sums import add_rounded
from mindtrain.kernels.swiglu import swiglu

_ROWS, _LENGTH, _WIDTH, _WINDOW = 2, 160, 48, 5
# These are relative to the reference's norm. They pass rounding, and catch a wrong index or a NaN.
_TOLERANCE, _FP8_TOLERANCE = 0.03, 0.2


def failures(
    hardware: Hardware, work: Workload, device: torch.device
) -> Iterator[tuple[str, str, str]]:
    """Yields the operation, kernel and cause of each failure. A replacement is tried too."""
    for operation in choose_kernels(hardware, work).names():
        while (name := choose_kernels(hardware, work).names()[operation]) != REFERENCE:
            try:
                _Trial(choose_kernels(hardware, work), work, device).compare(operation)
                break
            except Exception as error:  # Compilers and libraries raise all kinds of errors.
                lines = str(error).strip().splitlines() or [type(error).__name__]
                yield operation, name, lines[0][:300]
                hardware = replace(hardware, failed=hardware.failed | {(operation, name)})


class _Trial:
    """A method for each operation gives its results and gradients, always on the same inputs."""

    def __init__(self, kernels: Kernels, work: Workload, device: torch.device) -> None:
        self._kernels, self._work, self._device = kernels, work, device
        self._generator = torch.Generator()
        self._head_width = work.head_width or _WIDTH

    def compare(self, operation: str) -> None:
        outcomes = []
        for kernels in (self._kernels, REFERENCES):
            self._generator.manual_seed(0)
            with torch.enable_grad():
                outcomes.append(getattr(self, operation)(kernels))
        tolerance = _FP8_TOLERANCE if operation == "linear" else _TOLERANCE
        for ours, expected in zip(*outcomes, strict=True):
            error = (ours.float() - expected.float()).norm() / expected.float().norm()
            if ~(error <= tolerance):
                raise ArithmeticError(f"it differs from the reference by {error.item():.0%}")

    def _random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self._generator)
        return values.to(self._device, dtype or self._work.dtype)

    def _with_gradients(
        self, function: Callable[..., Tensor], *shapes: Sequence[int]
    ) -> list[Tensor]:
        inputs = [self._random(*shape).requires_grad_() for shape in shapes]
        result = function(*inputs)
        grad = self._random(*result.shape, dtype=result.dtype)
        return [result.detach(), *torch.autograd.grad(result, inputs, grad)]

    def attention(self, kernels: Kernels, documents: Documents | None = None) -> list[Tensor]:
        ids = torch.zeros(_ROWS, _LENGTH, dtype=torch.long, device=self._device)
        context = make_context(ids, documents, None, kernels)
        shapes = [(_ROWS, _LENGTH, heads, self._head_width) for heads in (4, 2, 2)]
        results = []
        for window in (None, _WINDOW) if self._work.has_window else (None,):
            function = partial(attend, context=context._replace(window=window), kernels=kernels)
            results += self._with_gradients(function, *shapes)
        return results

    def packed_attention(self, kernels: Kernels) -> list[Tensor]:
        positions = torch.arange(_LENGTH) % torch.tensor([[37], [131]])
        bounds = sequence_bounds(positions).to(self._device)
        return self.attention(kernels, Documents.from_positions(positions.to(self._device), bounds))

    def paged_attention(self, kernels: Kernels) -> list[Tensor]:
        width, count = self._head_width, blocks_for(_LENGTH)
        cache = KVCache(1, count + 1, 2, width, self._work.dtype, self._device)
        cache.store.copy_(self._random(*cache.store.shape))
        spans = [Span([0], 2, 3), Span(range(count, 0, -1), _LENGTH - 3, _LENGTH - 2)]
        q, k, v = (self._random(1, len(spans), heads, width) for heads in (4, 2, 2))
        return [
            cache.view(spans, kernels).attend(q, k, v, kernels, 0, width**-0.5, window)
            for window in ((None, _WINDOW) if self._work.has_window else (None,))
        ]

    def grouped_mm(self, kernels: Kernels) -> list[Tensor]:
        sizes = torch.tensor([141, 0, 19])
        # The loop's sizes never visit the device, so nothing here waits for it.
        ends = group_ends(sizes if kernels == REFERENCES else sizes.to(self._device), kernels)
        return self._with_gradients(
            lambda x, weights: grouped_linear(x, weights, ends, kernels),
            (_LENGTH, _WIDTH),
            (len(sizes), 3 * _WIDTH, _WIDTH),
        )

    def router(self, kernels: Kernels) -> list[Tensor]:
        shapes = (_LENGTH, _WIDTH), (_WIDTH, 4)
        return self._with_gradients(lambda a, b: fp32_matmul(a, b, kernels), *shapes)

    def linear(self, kernels: Kernels) -> list[Tensor]:
        shapes = (_LENGTH, _WIDTH), (2 * _WIDTH, _WIDTH)
        return self._with_gradients(lambda x, w: block_linear(x, w, None, kernels), *shapes)

    def loss_head(self, kernels: Kernels) -> list[Tensor]:
        return self.cross_entropy(replace(kernels, cross_entropy=REFERENCE))

    def cross_entropy(self, kernels: Kernels) -> list[Tensor]:
        tokens, kernels = 512, replace(kernels, chunk_logits=1)  # This makes two chunks.
        targets = torch.arange(tokens, device=self._device) % _LENGTH
        stored = self._work.dtype if self._work.storage == "fp32" else torch.bfloat16

        def loss(x: Tensor, w: Tensor) -> Tensor:
            return cross_entropy_sum(HeadInputs(x, (w / 8).to(stored), None, kernels), targets)

        shapes = (tokens, _WIDTH), (_LENGTH, _WIDTH)
        results = self._with_gradients(loss, *shapes)
        with torch.no_grad():  # Scoring has a kernel of its own.
            return [*results, loss(*(self._random(*shape) for shape in shapes))]

    def norm(self, kernels: Kernels) -> list[Tensor]:
        shapes = (_LENGTH, _WIDTH), (_WIDTH,)
        return self._with_gradients(lambda x, w: rms_norm(x, w, 1e-5, kernels), *shapes)

    def rope(self, kernels: Kernels) -> list[Tensor]:
        width = self._head_width
        table = self._random(2, _LENGTH, 1, width // 2, dtype=torch.float32)
        return self._with_gradients(lambda x: rotate(x, table, kernels), (_ROWS, _LENGTH, 3, width))

    def swiglu(self, kernels: Kernels) -> list[Tensor]:
        return self._with_gradients(lambda x: swiglu(x, kernels), (_LENGTH, 2 * _WIDTH))

    def stored(self, kernels: Kernels) -> list[Tensor]:
        results, kernels = [], replace(kernels, tile=1)  # This makes several tiles.
        for weight in self._stored_matrices():
            function = partial(stored_linear, weight=weight, kernels=kernels)
            results += self._with_gradients(function, (_LENGTH, _WIDTH))
        return results

    def _stored_matrices(self) -> Iterator[Tensor | Quantized]:
        yield self._random(_LENGTH, _WIDTH, dtype=torch.bfloat16)
        for kind in ("nf4", "int8"):
            matrix = Quantized.empty(torch.Size((_LENGTH, _WIDTH)), kind, self._device)
            matrix.codes.copy_(torch.randint(256, matrix.codes.shape, generator=self._generator))
            matrix.scales.copy_(self._random(*matrix.scales.shape) / 128)
            yield matrix

    def muon(self, kernels: Kernels) -> list[Tensor]:
        shapes = [(_LENGTH, _WIDTH), (_WIDTH, _LENGTH)] * 2
        matrices = [self._random(*shape, dtype=torch.float32) for shape in shapes]
        orthogonalise(matrices, 1, self._work.dtype == torch.bfloat16, kernels)
        return matrices

    def rounding(self, kernels: Kernels) -> list[Tensor]:
        total, addend, weight = (self._random(4096, dtype=torch.bfloat16) for _ in range(3))
        add_rounded(total, addend, 1, kernels)
        first, second = torch.zeros_like(weight), torch.zeros_like(weight)
        for positions in (0, torch.arange(4096, 0, -1, dtype=torch.int32, device=self._device)):
            self._update(kernels.rounding, weight, first, second, Noise(1, positions))
        return [total, weight, first, second]

    def adamw8bit(self, kernels: Kernels) -> list[Tensor]:
        weight = torch.zeros(16 * adamw.BLOCK, device=self._device)
        first, second = (
            adamw.Coded(
                weight.view(16, -1).byte(),
                weight.new_zeros(16),
                adamw.codebook(is_signed, self._device),
            )
            for is_signed in (True, False)
        )
        noise = Noise(1) if self._work.rounds_weights else None
        weight = weight.bfloat16() if noise else weight
        self._update(kernels.adamw8bit, weight, first, second, noise)
        return [weight, first.values(), second.values()]

    def _update(
        self,
        kernel: str | None,
        weight: Tensor,
        first: adamw.Moment,
        second: adamw.Moment,
        noise: Noise | None,
    ) -> None:
        """Takes one step, with both betas at a half."""
        grad, half = self._random(len(weight), dtype=weight.dtype), 0.5
        corrections = torch.full((2,), half, device=self._device)
        step = adamw.Step(corrections.new_zeros(()), corrections, 1.0, 0.0, half, half, 1e-8)
        if kernel == "triton":
            from mindtrain.kernels.triton.adamw import update

            update(weight, grad, first, second, step, noise)
        else:
            adamw.update(weight, grad, first, second, step, noise.draw(weight) if noise else None)
