"""What a device holds while it samples for reinforcement learning, between two updates."""

from typing import NamedTuple

import torch

from mindtrain.kernels.paged import (
    BLOCK,
    GATHERED_BYTES,
    LONG_SPAN_DIVISOR,
    blocks_for,
    usual_pass_tokens,
)
from mindtrain.model.gpt_spec import GPTSpec, gpt_spec
from mindtrain.model.spec import ModelSpec
from mindtrain.transforms.storage import frozen_dtype, with_storage

USUAL_ROLLOUT_BATCH = 256
SCORED_TOKENS = 2048  # A reward model takes so many at a time, or one sample.
_LOGIT_COPIES = 5  # in fp32, while tokens are chosen
_REWARD_WIDTHS = 24  # A pass without gradients holds about so many times the width for a token.


class RewardSize(NamedTuple):
    parameters: int
    width: int


def sampler_spec(spec: ModelSpec) -> GPTSpec:
    """The trained model without its adapters and its score head."""
    assert isinstance(spec, GPTSpec)
    dtype, kind = ("bf16", spec.storage) if spec.is_quantized else (spec.storage, "none")
    plain = with_storage(gpt_spec(spec.config), dtype, kind)
    assert isinstance(plain, GPTSpec)
    return plain


def sampler_dtype(spec: ModelSpec, name: str, computed: torch.dtype) -> torch.dtype:
    """Rounding would change the router's choice."""
    info = spec.parameters[name]
    return info.dtype if info.role == "router" else frozen_dtype(spec, name, computed)


def takes_cpu_layout(spec: ModelSpec, device: torch.device) -> bool:
    """It costs a copy. That takes the gradients' place, unless only adapters have any."""
    return device.type == "cpu" and not spec.frozen_base


def cache_tokens(batch: int, length: int) -> int:
    """The scheduler keeps a block spare for each sequence."""
    return batch * (blocks_for(length) + 1) * BLOCK


def sampling_items(
    trained: ModelSpec,
    device: torch.device,
    dtype: torch.dtype,
    has_whole_weights: bool,
    batch: int,
    length: int,
    rewards: tuple[RewardSize, ...],
) -> dict[str, int]:
    """The activations are modelled. The rewards' come after the sampler has been freed."""
    spec, copied = sampler_spec(trained), 0
    for name, info in spec.parameters.items():
        stored = sampler_dtype(spec, name, dtype)
        is_laid_out = takes_cpu_layout(trained, device) and stored == torch.float32
        if is_laid_out or stored != info.dtype or not has_whole_weights:
            copied += info.shape.numel() * stored.itemsize
    adapters = sum(trained.parameters[n].shape.numel() for n in trained.names_with_role("adapter"))
    shape, width = spec.config, dtype.itemsize
    keys, queries = (heads * shape.head_width for heads in (shape.kv_heads, shape.num_heads))
    per_token = 4 * shape.hidden_size + shape.active_ffn_width
    tokens = min(max(batch, usual_pass_tokens(device.type)), batch * length)
    layer = 2 * keys * cache_tokens(batch, length) * width
    # A prompt that finds its start in the cache copies those keys and values, for each query head.
    prefixes = min(layer, max(layer // batch, GATHERED_BYTES // LONG_SPAN_DIVISOR))
    gathered = max(prefixes * (1 + queries // keys), min(layer, GATHERED_BYTES))
    # A pass has freed its activations when the logits come.
    passing = {
        "activations": tokens * per_token * width + gathered,
        "loss_head": _LOGIT_COPIES * 4 * batch * shape.vocab_size,
    }
    items = {"sampler": copied + 3 * adapters * width, "kv_cache": layer * shape.num_layers}
    items |= [max(passing.items(), key=lambda item: item[1])]
    widest = max((reward.width for reward in rewards), default=0)
    scoring = max(length, SCORED_TOKENS) * _REWARD_WIDTHS * widest * width
    return items if sum(items.values()) >= scoring else {"activations": scoring}
