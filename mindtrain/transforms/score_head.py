"""One more output for our GPT: a number for each token, which is a reward or PPO's value.

It is the product of the final hidden state and the parameter `score`. That starts at zero, and a
checkpoint that has it is still a plain language model to all other readers.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource

SCORE = "score"


@functools.lru_cache(maxsize=32)
def with_score_head(spec: ModelSpec) -> ModelSpec:
    scored = spec.configured(spec.vocab_size, _add_score_head)
    scored.has_score_head = True
    return scored


def _add_score_head(model: nn.Module, spec: ModelSpec) -> None:
    weight = nn.Parameter(torch.empty(spec.embedding_shape[1], device="meta"))
    if not all(parameter.requires_grad for parameter in model.parameters()):
        vars(weight).update(mindtrain_role="adapter")  # It is stored and saved as LoRA's are.
    model.register_parameter(SCORE, weight)
    plain_forward = model.forward

    def forward(input_ids: Tensor, **options: Any) -> Any:
        results = plain_forward(input_ids, **options)
        # A sharded parameter is whole only within this call, and a copy of it outlasts that.
        return results | {SCORE: getattr(model, SCORE).clone()} if "head" in options else results

    model.forward = forward


def scores(hidden: Tensor, weight: Tensor) -> Tensor:
    """In fp32, under autocast too. LoRA's trained tokens may have widened `hidden`."""
    return (hidden[..., : len(weight)].float() * weight.float()).sum(dim=-1)


def with_score_weight(weights: WeightSource, trained: Tensor | None) -> WeightSource:
    def weight(name: str, shape: torch.Size) -> Tensor:
        if name != SCORE:
            return weights(name, shape)
        return torch.zeros(shape) if trained is None else trained.clone()

    return weight
