"""The settings that torch keeps for the whole process: set for a run, and put back after it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.launcher import restoring_variables
from mindtrain.backends.memory import restoring_allocators


@contextmanager
def process_settings(config: BackendConfig, device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(restoring_variables("DS_ACCELERATOR", "LOCAL_RANK"))  # DeepSpeed's
        stack.enter_context(restoring_allocators(device))
        # Each step seeds the generators, and the caller's own draws must not follow from that.
        cards = [device] if device.type == "cuda" else []
        stack.enter_context(torch.random.fork_rng(cards, device_type="cuda"))
        if device.type == "cuda":
            stack.enter_context(matmul_precision("high" if config.tf32 else "highest"))
            # A process has one card, so the backward pass gains nothing from a thread of its own.
            # Without it, a step that waits for the host takes a fifth less time.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            # torch's own Triton kernels, in its newer versions, crash where there is no C compiler.
            if hasattr(torch.backends, "python_native"):
                stack.enter_context(torch.backends.python_native.triton.disabled())  # type: ignore[attr-defined]
        if config.deterministic:
            stack.enter_context(_deterministic())
        if config.compile:
            stack.enter_context(_compiler_settings())
        yield


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """torch has an old switch and newer ones. The old cannot be read once the newer disagree."""
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    old, newer = "highest", [backend.fp32_precision for backend in backends]
    with suppress(RuntimeError):
        old = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old)
        for backend, value in zip(backends, newer, strict=True):
            backend.fp32_precision = value


@contextmanager
def _deterministic() -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    filled = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    # This also stops the compiler from choosing its reductions by timing them.
    torch.use_deterministic_algorithms(True)
    # Nothing here reads such memory, and filling it would cost a launch for each tensor.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        torch.utils.deterministic.fill_uninitialized_memory = filled  # type: ignore[attr-defined]


@contextmanager
def _compiler_settings() -> Iterator[None]:
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch

    with (
        dynamo.patch(optimize_ddp=False),  # a graph per block already lets communication overlap
        # So that a failure comes in the forward pass, which can still be run uncompiled.
        functorch.patch(force_non_lazy_backward_lowering=True),
    ):
        yield
