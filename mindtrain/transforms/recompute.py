"""Activation checkpointing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from mindtrain.kernels.ops import ATTENTION, MATRIX_PRODUCTS, op_name
from mindtrain.model.gpt import GPT
from mindtrain.model.mlp import up_width

# checkpoint(function, *args): non-reentrant, and restoring the random state.
Checkpointer = Callable[..., Any]


@dataclass(frozen=True)
class Recomputation:
    mode: str = "none"
    layers: int | None = None  # only the first so many
    segments: int | None = None


def apply_recomputation(model: GPT, what: Recomputation, own: Checkpointer | None = None) -> None:
    """`own` is a library's checkpoint, to use in place of torch's."""
    run = own or partial(checkpoint, use_reentrant=False)
    if what.mode == "selective":
        width, shared = model.config.ffn_width, model.config.shared_experts
        widths = (up_width(model.config, width), up_width(model.config, width * shared))
        contexts = partial(create_selective_checkpoint_contexts, partial(_keep_costly, widths))
        run = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    if what.mode == "segments":
        # Stopping early would leave a block between its backend's two hooks.
        _recompute_segments(model, what, own or partial(run, early_stop=False))
    elif what.mode in ("attention", "ffn"):
        for block in list(model.blocks)[: what.layers]:
            half = getattr(block, what.mode)
            half.__class__ = _recomputing(half.__class__, own)
    elif what.mode != "none":
        for block in list(model.blocks)[: what.layers]:
            block.forward = partial(run, block.forward)


@cache
def _recomputing(kind: type, own: Checkpointer | None) -> type:
    """One subclass for all blocks. With a wrapper each, every block would be compiled anew."""

    def forward(self: Any, *inputs: Any) -> Any:
        def plain(*inputs: Any) -> Any:
            return kind.forward(self, *inputs)  # type: ignore[attr-defined]

        return own(plain, *inputs) if own else checkpoint(plain, *inputs, use_reentrant=False)

    return type(kind.__name__, (kind,), {"forward": forward})


def _keep_costly(widths: tuple[int, ...], ctx: Any, op: Any, *args: Any, **_: Any) -> Any:
    """Attention and the FFN's first product are three quarters of what a block would redo."""
    name = op_name(op)
    widening = name in MATRIX_PRODUCTS and args[MATRIX_PRODUCTS[name] + 1].shape[-1] in widths
    # The experts' kept rows are in the order of the first routing, so it must not be redone: a
    # near tie that fell the other way would shift them.
    keep = widening or name in (*ATTENTION, "topk")
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def segment_layers(total: int, what: Recomputation) -> list[range]:
    """The recomputed groups. Of a whole model's, the last is needed at once, and so is kept."""
    count = min(total, what.layers or total)
    groups = min(count, what.segments or max(2, count // 4))
    bounds = [-(-count * group // groups) for group in range(groups + 1)]
    ranges = [range(bounds[group], bounds[group + 1]) for group in range(groups)]
    return ranges[:-1] if count == total and groups > 1 else ranges


def _recompute_segments(model: GPT, what: Recomputation, run: Checkpointer) -> None:
    plain, segments = model.run_blocks, segment_layers(len(model.blocks), what)

    def run_blocks(layers: range, x: Tensor, *context: Any) -> tuple[Tensor, list[Tensor]]:
        if not torch.is_grad_enabled():
            return plain(layers, x, *context)
        routings = []
        for segment in segments:
            x, routing = run(partial(plain, segment), x, *context)
            routings += routing
        x, routing = plain(range(segments[-1].stop, layers.stop), x, *context)
        return x, routings + routing

    model.run_blocks = run_blocks  # type: ignore[method-assign, assignment]
