"""Weights that are stored in fewer bits: all of them in bf16, or a frozen base quantized.

A quantized matrix `NAME` becomes the parameters `NAME_codes` and `NAME_scales`. The blocks' take
the format that was asked for. The embedding and the head take int8, since 4 bits would cost them
more accuracy. LoRA's adapters stay in fp32.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mindtrain.errors import ConfigError
from mindtrain.kernels.quantized import Quantized, quantize
from mindtrain.model.layout import Box
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import StoredWeights, WeightSource

CODES, SCALES = "_codes", "_scales"
_TABLES = ("embedding", "head")


@functools.lru_cache(maxsize=32)
def with_storage(spec: ModelSpec, param_dtype: str, quantize_base: str = "none") -> ModelSpec:
    spec = spec.in_fp32 or spec
    storage = param_dtype if quantize_base == "none" else quantize_base
    if storage == "fp32":
        return spec
    transforms: list[Any] = [_store_in_bf16]
    if quantize_base != "none":
        if not spec.reads_stored_weights:
            raise ConfigError(
                f"--quantize-base is for the built-in GPT, not {spec.name}. Use --param-dtype bf16."
            )
        kinds = dict.fromkeys(spec.names_with_role("hidden"), quantize_base)
        kinds |= {name: "int8" for name in _TABLES if name in spec.parameters}
        if odd := [n for n, k in kinds.items() if k == "nf4" and spec.parameters[n].shape[-1] % 2]:
            raise ConfigError(f"nf4 needs rows of even length, unlike {odd[0]}'s. Use int8.")
        transforms.append(functools.partial(_quantize_matrices, kinds))
    stored = spec.configured(spec.vocab_size, *transforms)
    stored.storage, stored.in_fp32 = storage, spec
    return stored


def _store_in_bf16(model: nn.Module, spec: ModelSpec) -> None:
    for parameter in model.parameters():
        if getattr(parameter, "mindtrain_role", None) != "adapter":
            parameter.data = parameter.data.bfloat16()


def _quantize_matrices(kinds: dict[str, str], model: nn.Module, spec: ModelSpec) -> None:
    for path, kind in kinds.items():
        parent, _, name = path.rpartition(".")
        owner = model.get_submodule(parent)
        matrix = Quantized.empty(getattr(owner, name).shape, kind, "meta")
        owner.register_parameter(name, None)
        parts = (CODES, matrix.codes, 2 if matrix.is_nf4 else 1), (SCALES, matrix.scales, 0)
        for ending, tensor, weights in parts:
            parameter = nn.Parameter(tensor, requires_grad=False)
            vars(parameter).update(mindtrain_weights_per_element=weights)
            owner.register_parameter(name + ending, parameter)


def quantizing(weights: WeightSource, spec: ModelSpec, device: torch.device) -> WeightSource:
    """Adds the codes and scales to a plain model's weights. One matrix is whole at a time."""
    if not spec.is_quantized:
        return weights

    @functools.lru_cache(maxsize=1)  # The scales are asked for right after the codes.
    def quantized(name: str) -> Quantized:
        info = spec.parameters[name + CODES]
        shape = torch.Size((*info.shape[:-1], info.shape[-1] * info.weights_per_element))
        return quantize(
            weights(name, shape), "nf4" if info.dtype == torch.uint8 else "int8", device
        )

    def weight(name: str, shape: torch.Size) -> Tensor:
        if name.endswith(CODES):
            return quantized(name.removesuffix(CODES)).codes
        if name.endswith(SCALES):
            return quantized(name.removesuffix(SCALES)).scales
        return weights(name, shape)

    return weight


def as_stored(weights: WeightSource, spec: ModelSpec) -> WeightSource:
    """Gives each weight the dtype that the model stores it in."""
    if spec.storage == "fp32":
        return weights
    if isinstance(weights, StoredWeights):
        return _CastWeights(weights, spec)
    return lambda name, shape: weights(name, shape).to(spec.parameters[name].dtype).contiguous()


def frozen_dtype(spec: ModelSpec, name: str, computed: torch.dtype) -> torch.dtype:
    """For a model that is only run, such as a teacher."""
    return computed if spec.storage == "fp32" else spec.parameters[name].dtype


class _CastWeights(StoredWeights):
    def __init__(self, weights: StoredWeights, spec: ModelSpec) -> None:
        self._weights, self._spec = weights, spec

    def read(self, name: str, shape: torch.Size, box: Box) -> Tensor:
        return self._weights.read(name, shape, box).to(self._spec.parameters[name].dtype)


def upcast_when_used(model: nn.Module, spec: ModelSpec, dtype: torch.dtype) -> None:
    """For a model that cannot compute in `dtype` with bf16 weights. It gets fp32 copies of them.

    Those of a block last until its backward pass, unless it is recomputed.
    """
    if spec.storage == "fp32" or spec.reads_stored_weights or dtype == torch.bfloat16:
        return
    blocks = spec.blocks_of(model)
    inner = set(blocks.modules())
    for block in blocks:
        block.forward = _with_fp32_copies(block.forward, list(block.modules()))
    model.forward = _with_fp32_copies(model.forward, [m for m in model.modules() if m not in inner])


def _with_fp32_copies(forward: Callable[..., Any], modules: list[nn.Module]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(*inputs: Any, **options: Any) -> Any:
        stored = [dict(module._parameters) for module in modules]
        for module, own in zip(modules, stored, strict=True):
            copies: Any = {name: p.float() for name, p in own.items() if p is not None}
            module._parameters.update(copies)
        try:
            return forward(*inputs, **options)
        finally:
            for module, own in zip(modules, stored, strict=True):
                module._parameters.update(own)

    return call
