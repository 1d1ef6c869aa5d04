"""Which meshes a model fits, and the model as one rank of a mesh sees it."""

import functools

from torch import nn

from mindtrain.errors import ConfigError
from mindtrain.model.gpt import GPT, MLP, Attention
from mindtrain.model.gpt_spec import GPTSpec
from mindtrain.model.moe import MixtureOfExperts
from mindtrain.model.spec import ModelSpec
from mindtrain.transforms.mesh.axes import Axes
from mindtrain.transforms.mesh.experts import split_experts
from mindtrain.transforms.mesh.layers import split_attention, split_mlp
from mindtrain.transforms.mesh.root import split_root


def counts_to_divide(spec: ModelSpec, axis: str, tensor_ranks: int) -> dict[str, int]:
    """What the size of this axis must divide, by name."""
    if not isinstance(spec, GPTSpec):
        raise ConfigError(
            f"--{axis}-parallel is for the built-in GPT, not {spec.name}. Leave it out: "
            "--backend fsdp shards any model."
        )
    config = spec.config
    if axis == "expert":
        if not config.use_moe:
            raise ConfigError(f"--expert-parallel needs experts, and {spec.name} has none.")
        return {"experts": config.num_experts}
    if axis == "context":
        name = "query heads" if tensor_ranks == 1 else "query heads of a tensor rank"
        return {name: config.num_heads // tensor_ranks}
    mlp = config.ffn_width * (config.shared_experts if config.use_moe else 1)
    return {"key and value heads": config.kv_heads, "feed-forward size": mlp}


@functools.lru_cache(maxsize=64)
def on_mesh(spec: ModelSpec, axes: Axes) -> ModelSpec:
    """Its parameters have the shapes of this rank's parts, before FSDP shards those."""
    if all(axis.size == 1 for axis in axes):
        return spec
    local = spec.configured(spec.vocab_size, functools.partial(_split_model, axes))
    size = axes.tensor.size
    local.costly_widths = (*spec.costly_widths, *(width // size for width in spec.costly_widths))
    local.fp8_sizes = {
        name: count if name == "hidden size" else count // size
        for name, count in (spec.fp8_sizes or {}).items()
    }
    return local


def _split_model(axes: Axes, model: nn.Module, spec: ModelSpec) -> None:
    divides_rows = axes.context.size * axes.tensor.size > 1
    for module in model.modules():
        if isinstance(module, MixtureOfExperts):
            split_experts(module, axes)
        elif isinstance(module, MLP):
            split_mlp(module, axes)
        elif isinstance(module, Attention) and divides_rows:
            split_attention(module, axes)
        elif isinstance(module, GPT) and divides_rows:
            split_root(module, axes)
