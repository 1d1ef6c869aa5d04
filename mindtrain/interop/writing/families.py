"""Which stock architecture a model is, and the changes of form that make it exactly that."""

from dataclasses import replace

import torch
from torch import Tensor

from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import WeightSource, parameter_shapes

Model = tuple[ModelConfig, WeightSource]


def why_not_stock(config: ModelConfig) -> str | None:
    if config.positions == "learned":
        family = "learned positions come only in GPT-2"
        traits = {
            "RMSNorm": config.norm == "rms",
            "SwiGLU": config.activation == "swiglu",
            "QK-norm": config.qk_norm,
            "experts": config.use_moe,
            "grouped queries": config.kv_heads != config.num_heads,
            "a head size of its own": config.head_width * config.num_heads != config.hidden_size,
        }
    else:
        family = "RoPE comes in Llama and Qwen"
        traits = {
            "LayerNorm": config.norm == "layer",
            config.activation: config.activation != "swiglu",
            "a bias on the head": config.head_bias,
            "feed-forward biases beside QK-norm": config.ffn_bias and config.qk_norm,
        }
    extra = [trait for trait, present in traits.items() if present]
    return f"{family}, without {' or '.join(extra)}" if extra else None


def with_zeros(model: Model, **changes: object) -> Model:
    """For biases or a shared expert that an architecture cannot do without."""
    config, weights = model
    present = parameter_shapes(config)
    return (
        replace(config, **changes),  # type: ignore[arg-type]
        lambda name, shape: weights(name, shape) if name in present else torch.zeros(shape),
    )


def as_gpt2(model: Model) -> Model:
    model = _without_head_bias(model) if model[0].head_bias else model
    return with_zeros(model, qkv_bias=True, attention_bias=True, ffn_bias=True)


def _without_head_bias(model: Model) -> Model:
    """LayerNorm's outputs sum to zero before its gain, so the last follows from the others.

    That frees one to be a constant 1, whose column of the head is then the bias.
    """
    config, weights = model
    shapes = parameter_shapes(config)

    def read(name: str) -> Tensor:
        return weights(name, shapes[name]).double()

    def folded(name: str, shape: torch.Size) -> Tensor:
        if name in ("norm.weight", "norm.bias"):
            return ((torch.arange(shape[0]) == shape[0] - 1) == (name == "norm.bias")).float()
        if name != "head":
            return weights(name, shape)
        head = read("embedding" if config.tie_head else "head")
        result = head * read("norm.weight")
        result = result - result[:, -1:]
        result[:, -1] = head @ read("norm.bias") + read("head_bias")
        return result.float()

    return replace(config, head_bias=False, tie_head=False), folded
