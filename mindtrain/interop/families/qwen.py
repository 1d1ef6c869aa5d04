"""Qwen2 is Llama with biases on q, k and v, and Qwen3 with QK-norm. Both come with experts too."""

from collections.abc import Collection, MutableMapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.interop.families.family import ConfigReader, Key, Model, with_zeros
from mindtrain.interop.families.llama import (
    NO_BIASES,
    Llama,
    read_windows,
    take_window,
    without_bias_keys,
    write_windows,
)
from mindtrain.interop.layouts import Layout, NamedTensors
from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import WeightSource

_SHARED_GATE, _SHARED_DOWN = ".shared_expert_gate.weight", ".shared_expert.down_proj.weight"
_SHARED_WIDTH = "shared_expert_intermediate_size"


class _Qwen(Llama):
    keys: ClassVar = Llama.keys | {"max_position_embeddings": Key("max_positions", int, 32768)}


class _DenseQwen(_Qwen):
    features = ("sliding_window", "global_layers")

    def read_layers(self, reader: ConfigReader, settings: dict[str, Any]) -> dict[str, Any]:
        window = take_window(reader, 4096)
        count, first = settings["num_layers"], reader.take("max_window_layers", int, 28)
        is_used = reader.take("use_sliding_window", bool, False)
        return read_windows(reader, count, window if is_used else None, range(min(first, count)))

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        content = super().write_config(config)
        if config.sliding_window:
            content |= {"use_sliding_window": True, "max_window_layers": len(config.global_layers)}
            content |= write_windows(config)
        return content


class Qwen2(_DenseQwen):
    traits: ClassVar = Llama.traits | NO_BIASES | {"qkv_bias": True}
    keys: ClassVar = without_bias_keys(_Qwen.keys)

    def for_transformers(self, model: Model) -> Model:
        return model

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        # Only llama.cpp's Llama, which takes the biases too, has a head size of its own.
        return "qwen2" if config.head_width * config.num_heads == config.hidden_size else "llama"


class Qwen3(_DenseQwen):
    traits: ClassVar = Llama.traits | {"qk_norm": True}
    keys: ClassVar = _Qwen.keys | {"head_dim": Key("head_size", int, 128)}

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        return "qwen3"


class _QwenMoe(_Qwen):
    keys: ClassVar = _Qwen.keys | {
        "intermediate_size": Key("ffn_size", int, None),  # The experts' own size replaces it.
        "num_experts": Key("num_experts", int, None),
        "num_experts_per_tok": Key("experts_per_token", int),
        "moe_intermediate_size": Key("ffn_size", int),
        "norm_topk_prob": Key("normalize_routing", bool, False),
    }

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        reader.require("decoder_sparse_step", 1)
        reader.require("use_sliding_window", False)
        reader.take("sliding_window", int, None)
        settings, experts = super().read_config(reader), reader.take("num_local_experts", int, 128)
        if settings["num_experts"] is None:
            settings["num_experts"] = experts
        balance_weight = reader.take("router_aux_loss_coef", float, 0.001)
        return settings | {"shared_experts": 0, "balance_weight": balance_weight}

    def gguf_architecture(self, config: ModelConfig) -> str | None:
        if config.routing_is_normalized and not config.shared_experts:
            return "qwen3moe" if config.qk_norm else "llama"
        return "glm4moe"  # Only there are QK-norm and renormalisation both optional.


class Qwen3Moe(_QwenMoe):
    traits: ClassVar = Qwen3.traits | {"use_moe": True}

    def why_not_in_transformers(self, config: ModelConfig) -> str | None:
        reason = "Qwen3-MoE has no shared expert, and Qwen2-MoE no QK-norm"
        return reason if config.shared_experts else None


class Qwen2Moe(_QwenMoe):
    """It weighs its shared expert by a sigmoid gate. A gate of zeros gives exactly a half."""

    traits: ClassVar = Llama.traits | {"use_moe": True}

    def why_not_in_transformers(self, config: ModelConfig) -> str | None:
        return "Qwen2-MoE has no bias on the attention output" if config.attention_bias else None

    def read_config(self, reader: ConfigReader) -> dict[str, Any]:
        settings, shared = super().read_config(reader), reader.take(_SHARED_WIDTH, int)
        if (width := settings["ffn_size"]) < 1 or shared % width:
            raise ConfigError(f"{_SHARED_WIDTH} is no multiple of moe_intermediate_size.")
        qkv_bias = reader.take("qkv_bias", bool, True)
        return settings | {"shared_experts": shared // width, "qkv_bias": qkv_bias}

    def write_config(self, config: ModelConfig) -> dict[str, Any]:
        shared = config.shared_experts * config.ffn_width
        return super().write_config(config) | {_SHARED_WIDTH: shared}

    def layout(self, config: ModelConfig, stored: Collection[str] = ()) -> Layout:
        return {
            name: [p._replace(scale=0.5) if p.name.endswith(_SHARED_DOWN) else p for p in parts]
            for name, parts in super().layout(config, stored).items()
        }

    def read_tensors(self, tensors: MutableMapping[str, Tensor], source: str) -> None:
        for gate in [name for name in tensors if name.endswith(_SHARED_GATE)]:
            if tensors.pop(gate).any():
                raise CheckpointError(
                    f"{source} has {gate}: mindtrain has no gate on a shared expert."
                )

    def write_tensors(self, config: ModelConfig, weights: WeightSource) -> NamedTensors:
        for name, tensor in super().write_tensors(config, weights):
            if name.endswith(_SHARED_DOWN):
                yield name.replace(_SHARED_DOWN, _SHARED_GATE), torch.zeros(1, len(tensor))
            yield name, tensor

    def for_transformers(self, model: Model) -> Model:
        return with_zeros(model, qkv_bias=True, shared_experts=max(1, model[0].shared_experts))
