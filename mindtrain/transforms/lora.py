"""LoRA for any model. Each matrix inside a fused layer gets an adapter of its own.

A layer's adapters are its parameters `NAME_a` and `NAME_b`, where NAME is the projection's, such
as `q_proj`.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.errors import ConfigError
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource, weight_generator
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.token_rows import add_token_rows

Projections = Mapping[str, int]  # the matrices in a layer, with their output sizes
# A and B by a matrix's name, where B @ A is added to it. A tied head has an entry of its own.
Factors = dict[str, tuple[Tensor, Tensor]]


@functools.lru_cache(maxsize=32)
def with_lora(spec: ModelSpec, config: LoraConfig) -> ModelSpec:
    if not config.is_enabled:
        return spec
    return spec.configured(spec.vocab_size, functools.partial(_add_adapters, config))


def _add_adapters(config: LoraConfig, model: nn.Module, spec: ModelSpec) -> None:
    layers = spec.projections(model)
    known = {_short_name(name) for projections in layers.values() for name in projections}
    targets = set(map(_short_name, ",".join(config.lora_targets).replace(",", " ").split()))
    if not known or targets - known:
        raise ConfigError(
            f"LoRA cannot adapt {min(targets - known, default='anything')} in this model. Choose "
            f"--lora-targets among {', '.join(sorted(known)) or 'the nn.Linear layers of a block'}."
        )
    model.requires_grad_(False)
    if config.lora_token_ids:
        add_token_rows(model, config.lora_token_ids)
    for layer, projections in layers.items():
        for name, outputs in projections.items():
            if _short_name(name) in (targets or known):
                _add_factor(layer, f"{name}_a", config.lora_rank, layer.in_features)
                _add_factor(layer, f"{name}_b", outputs, config.lora_rank)
                vars(layer).update(lora_projections=projections, lora_scale=config.scale)
                # All layers share one function, or each block would be compiled anew.
                layer.forward = MethodType(_forward_with_adapters, layer)  # type: ignore[method-assign]


def _short_name(projection: str) -> str:
    return projection.lower().removesuffix("_proj")


def _add_factor(layer: nn.Module, name: str, *shape: int) -> None:
    factor = nn.Parameter(torch.empty(shape, device="meta"))
    factor.mindtrain_role = "adapter"  # type: ignore[attr-defined]
    layer.register_parameter(name, factor)


def _forward_with_adapters(layer: Any, x: Tensor, *arguments: Any) -> Tensor:
    result = type(layer).forward(layer, x, *arguments)
    a, b = joint_factors(layer.lora_projections, lambda name: getattr(layer, name, None))
    return result + F.linear(F.linear(x, a) * layer.lora_scale, b)


def joint_factors(
    projections: Projections, read: Callable[[str], Tensor | None]
) -> tuple[Tensor, Tensor]:
    """Returns A and B for a whole layer, from the factors of those projections that have them."""
    factors = [(read(f"{name}_a"), read(f"{name}_b"), rows) for name, rows in projections.items()]
    a = torch.cat([factor for factor, _, _ in factors if factor is not None])
    b = [a.new_zeros(rows, 0) if factor is None else factor for _, factor, rows in factors]
    return a, torch.block_diag(*b)


def factors_by_matrix(
    layers: Mapping[str, Projections],
    config: LoraConfig,
    read: Callable[[str], Tensor | None],
    vocabulary: int,
) -> Factors:
    """Returns all that LoRA adds to our GPT. `read` gives a parameter by its name, if it exists."""
    factors = Factors()
    for path, projections in layers.items():
        a, b = joint_factors(projections, lambda factor: read(f"{path}.{factor}"))  # noqa: B023
        factors[f"{path}.weight"] = a, b * config.scale
    if (rows := read("embedding_rows")) is not None:
        ids = torch.tensor(config.lora_token_ids, device=rows.device)
        readers, own = F.one_hot(ids, vocabulary).T.to(rows.dtype), read("head_rows")
        factors |= {"embedding": (rows, readers), "head": (rows if own is None else own, readers)}
    return factors


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model is its frozen base."""
    scales = {m: vars(m)["lora_scale"] for m in model.modules() if "lora_scale" in vars(m)}
    tokens = getattr(model, "trained_tokens", None)
    try:
        for layer in scales:
            vars(layer)["lora_scale"] = 0.0
        if tokens is not None:
            model.trained_tokens = torch.full_like(tokens, -(2**40))  # No token has that id.
        yield
    finally:
        for layer, scale in scales.items():
            vars(layer)["lora_scale"] = scale
        if tokens is not None:
            model.trained_tokens = tokens


def adapted_layers(spec: ModelSpec) -> dict[str, Projections]:
    """By the path of each layer that has adapters."""
    modules = spec.empty_model().named_modules()
    return {path: vars(m)["lora_projections"] for path, m in modules if hasattr(m, "lora_scale")}


def with_new_adapters(weights: WeightSource, spec: ModelSpec, seed: int) -> WeightSource:
    """Adds the adapters' initial values to a base model's weights: A at random, and B zero."""
    layers = adapted_layers(spec) if spec.names_with_role("adapter") else {}
    a_factors = {f"{path}.{name}_a" for path, projections in layers.items() for name in projections}

    def weight(name: str, shape: torch.Size) -> Tensor:
        if spec.parameters[name].role != "adapter":
            return weights(name, shape)
        if name not in a_factors:
            return torch.zeros(shape)
        std = (3 * shape[1]) ** -0.5  # that of PEFT's uniform initialisation
        return torch.empty(shape).normal_(std=std, generator=weight_generator(seed, name))

    return weight
