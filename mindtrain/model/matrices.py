"""The matrices inside the blocks: what each fused parameter holds, and what they cost to run."""

from functools import cache

from mindtrain.model.config import ModelConfig
from mindtrain.model.linear import Linear
from mindtrain.model.lora import Parts
from mindtrain.model.weights import empty_model, parameter_shapes


@cache
def hidden_matrices(config: ModelConfig) -> dict[str, list[int]]:
    """By parameter, the rows of each matrix in it, with stacked experts laid end to end."""
    queries, keys = config.num_heads * config.head_width, config.kv_heads * config.head_width
    matrices = {}
    for name, shape in parameter_shapes(config).items():
        kind, rows = name.removesuffix(".weight").rpartition(".")[2], shape[:-1].numel()
        if kind == "qkv":
            matrices[name] = [queries, keys, keys]
        elif kind in ("out", "up", "down"):
            each = config.ffn_width if kind == "up" else config.hidden_size
            matrices[name] = [each] * (rows // each)
    return matrices


def adapted_matrices(config: ModelConfig) -> dict[str, Parts]:
    modules = empty_model(config).named_modules()
    return {f"{n}.weight": m.parts for n, m in modules if isinstance(m, Linear) and m.is_adapted}


def flops_per_token(config: ModelConfig, length: int) -> int:
    """Forward and backward, with causal attention counted by half and nothing recomputed."""
    queries, keys = config.num_heads * config.head_width, config.kv_heads * config.head_width
    visited = config.experts_per_token + config.shared_experts if config.use_moe else 1
    ffn = (3 if config.activation == "swiglu" else 2) * config.ffn_width * visited
    block = config.hidden_size * (2 * queries + 2 * keys + ffn)
    products = config.num_layers * block + config.hidden_size * config.vocab_size
    passes = 2 if config.lora_rank else 3  # a frozen weight needs no gradient
    return 2 * passes * products + 6 * config.num_layers * queries * length
