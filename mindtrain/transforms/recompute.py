"""Activation checkpointing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from mindtrain.kernels.ops import ATTENTION, MATRIX_PRODUCTS, op_name, product_width
from mindtrain.model.spec import ModelSpec

# It is called as checkpoint(function, *args), is not reentrant, and restores the random state.
Checkpointer = Callable[..., Any]


@dataclass(frozen=True)
class Recomputation:
    mode: str = "none"
    layers: int | None = None  # how many blocks to recompute, from the first on
    segments: int | None = None


def apply_recomputation(
    model: nn.Module, spec: ModelSpec, what: Recomputation, own: Checkpointer | None = None
) -> None:
    """`own` is a library's checkpoint function, to use in place of torch's."""
    blocks = list(spec.blocks_of(model))
    if not any(p.is_trained for p in spec.parameters.values() if p.role == "embedding"):
        blocks[0].register_forward_pre_hook(_require_input_gradient)
    run = own or partial(checkpoint, use_reentrant=False)
    if what.mode == "selective":
        policy = partial(_keep_costly, spec.costly_widths)
        contexts = partial(create_selective_checkpoint_contexts, policy)
        run = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    if what.mode == "segments":
        # Stopping early would run a block's pre-forward hook without its post-forward hook.
        segments = segment_layers(len(blocks), what)
        _recompute_segments(model, segments, own or partial(run, early_stop=False))
    elif what.mode in ("attention", "ffn"):
        forward = _recomputed_forward(own)
        for block in blocks[: what.layers]:
            half = getattr(block, what.mode)
            half.forward = MethodType(forward, half)
    elif what.mode != "none":
        for block in blocks[: what.layers]:
            block.forward = partial(run, block.forward)


def _require_input_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> None:
    """After a frozen embedding, the first block would otherwise differ from the rest.

    It would need a compiled graph of its own, and ZeRO-3 would release its weights too early.
    """
    if inputs and block.training:
        inputs[0].requires_grad_()


def _recomputed_forward(own: Checkpointer | None) -> Callable[..., Any]:
    """All blocks share this one function, or each of them would be compiled anew."""

    def forward(module: Any, *inputs: Any) -> Any:
        def plain(*inputs: Any) -> Any:
            return type(module).forward(module, *inputs)

        return own(plain, *inputs) if own else checkpoint(plain, *inputs, use_reentrant=False)

    return forward


def _keep_costly(widths: tuple[int, ...], ctx: Any, op: Any, *args: Any, **_: Any) -> Any:
    """Attention and the FFN's first product are three quarters of what a block would redo."""
    name = op_name(op)
    widening = name in MATRIX_PRODUCTS and product_width(name, args) in widths
    # The experts' kept rows are in the order of the first routing, so it must not be redone: a
    # near tie that fell the other way would shift them.
    keep = widening or name in (*ATTENTION, "topk")
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def segment_layers(total: int, what: Recomputation) -> list[range]:
    """The groups of blocks to recompute. The last is kept, as the backward pass starts there."""
    count = min(total, what.layers or total)
    groups = min(count, what.segments or max(2, count // 4))
    bounds = [-(-count * group // groups) for group in range(groups + 1)]
    ranges = [range(bounds[group], bounds[group + 1]) for group in range(groups)]
    return ranges[:-1] if count == total and groups > 1 else ranges


def _recompute_segments(model: Any, segments: list[range], run: Checkpointer) -> None:
    """A model that offers this mode has GPT's `run_blocks`."""
    plain = model.run_blocks

    def run_blocks(layers: range, x: Tensor, *context: Any) -> tuple[Tensor, list[Tensor]]:
        if not torch.is_grad_enabled():
            return plain(layers, x, *context)
        router_stats = []
        for segment in segments:
            x, stats = run(partial(plain, segment), x, *context)
            router_stats += stats
        x, stats = plain(range(segments[-1].stop, layers.stop), x, *context)
        return x, router_stats + stats

    model.run_blocks = run_blocks
