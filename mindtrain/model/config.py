"""The architecture of a GPT. The defaults are the minimind2-small preset."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting


def pad_to_tile(size: int) -> int:
    """Matrix products are fastest on multiples of 64."""
    return -(-size // 64) * 64


@dataclass(frozen=True)
class ModelConfig:
    preset: str = setting("minimind2-small", "the preset that the other model settings override")
    vocab_size: int = setting(6400, "size of the tokenizer to train", at_least=1)
    hidden_size: int = setting(512, "width of the residual stream", at_least=1)
    num_layers: int = setting(8, "number of blocks", at_least=1)
    num_heads: int = setting(8, "query heads", at_least=1)
    num_kv_heads: int | None = setting(2, "key and value heads; null: one per query", at_least=1)
    head_size: int | None = setting(None, "default: hidden_size / num_heads", at_least=1)
    ffn_size: int | None = setting(None, "default: from ffn_ratio", at_least=1)
    ffn_ratio: float = setting(8 / 3, "ffn_size / hidden_size, before padding to 64", above=0)
    activation: Literal["swiglu", "relu", "gelu"] = setting("swiglu", "gelu is the tanh form")
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm or LayerNorm")
    norm_eps: float = setting(1e-5, "epsilon of every norm", above=0)
    qk_norm: bool = setting(False, "RMSNorm on each head's query and key")
    positions: Literal["rope", "learned"] = setting("rope", "position encoding")
    max_positions: int = setting(32768, "the longest sequence that the model takes", at_least=2)
    rope_base: float = setting(1e6, "base of RoPE's frequencies", above=0)
    rope_scaling: float | None = setting(None, "YaRN: stretches RoPE so many times", above=1)
    rope_original_length: int | None = setting(None, "the length that YaRN stretches", at_least=2)
    trained_length: int | None = setting(
        None, "the longest rows that the first weights have seen; default: their own", at_least=1
    )
    qkv_bias: bool = setting(False, "bias on queries, keys and values")
    attention_bias: bool = setting(False, "bias on the attention output")
    ffn_bias: bool = setting(False, "biases in the feed-forward layers")
    head_bias: bool = setting(False, "bias on the output head")
    tie_head: bool = setting(True, "the output head shares the embedding's weights")
    dropout: float = setting(0.0, "on the embedding and each residual branch", at_least=0, below=1)
    init_std: float | None = setting(
        None, "of the initial weights; default: 0.5 / sqrt(hidden_size)", above=0
    )
    use_moe: bool = setting(False, "a mixture of experts in every block")
    num_experts: int = setting(4, "routed experts per block", at_least=2)
    experts_per_token: int = setting(2, "routed experts that each token visits", at_least=1)
    shared_experts: int = setting(1, "experts that every token visits", at_least=0)
    normalize_routing: bool | None = setting(
        None, "rescale the chosen experts' weights to sum to 1; default: unless there is just one"
    )
    balance_weight: float = setting(0.1, "weight of the expert balance loss", at_least=0)

    def __post_init__(self) -> None:
        check_fields(self, "model")
        if self.rope_scaling and not (self.positions == "rope" and self.rope_original_length):
            raise ConfigError("model.rope_scaling needs RoPE, and model.rope_original_length.")
        if self.head_size is None and self.hidden_size % self.num_heads:
            nearest = max(1, round(self.hidden_size / self.num_heads / 2)) * 2 * self.num_heads
            raise ConfigError(
                f"model.hidden_size {self.hidden_size} does not divide into {self.num_heads} "
                f"heads. Use --hidden-size {nearest}, or change --model.num_heads."
            )
        if self.num_heads % self.kv_heads:
            raise ConfigError(
                f"model.num_heads {self.num_heads} must be a multiple of model.num_kv_heads "
                f"{self.kv_heads}. Change either."
            )
        if self.positions == "rope" and self.head_width % 2:
            raise ConfigError(
                f"RoPE needs an even head size, and this model's is {self.head_width}. "
                f"Make --hidden-size a multiple of {2 * self.num_heads}."
            )
        if self.use_moe and self.experts_per_token > self.num_experts:
            raise ConfigError(
                f"model.experts_per_token {self.experts_per_token} is more than "
                f"model.num_experts {self.num_experts}. Change either."
            )
        if self.use_moe and self.ffn_bias:
            raise ConfigError("Experts have no biases. With --use-moe, add --model.ffn_bias false.")

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        return self.head_size or self.hidden_size // self.num_heads

    @property
    def ffn_width(self) -> int:
        return self.ffn_size or pad_to_tile(max(1, math.floor(self.hidden_size * self.ffn_ratio)))

    @property
    def up_width(self) -> int:
        """SwiGLU's gate and up projections are one matrix, with the gate's rows first."""
        return 2 * self.ffn_width if self.activation == "swiglu" else self.ffn_width

    @property
    def kernel_needs(self) -> dict[str, Any]:
        """What the model needs kernels for, as the fields of a Workload."""
        return {
            "head_width": self.head_width,
            "expert_sizes": (self.hidden_size, self.ffn_width) if self.use_moe else (),
            "has_rope": self.positions == "rope",
            "has_rms_norm": self.norm == "rms" or self.qk_norm,
        }

    @property
    def reach(self) -> int:
        """The longest text that the weights can be expected to follow."""
        stretched = int((self.rope_scaling or 0) * (self.rope_original_length or 0))
        return min(self.max_positions, max(stretched, self.trained_length or self.max_positions))

    @property
    def initial_std(self) -> float:
        return self.init_std or 0.5 / math.sqrt(self.hidden_size)

    @property
    def routing_is_normalized(self) -> bool:
        # One weight rescaled to 1 is a constant, and would leave the router without a gradient.
        if self.normalize_routing is None:
            return self.experts_per_token > 1
        return self.normalize_routing


# These settings may differ from a checkpoint's, because its weights do not depend on them.
FREE_SETTINGS = ("preset", "dropout", "balance_weight", "init_std", "trained_length")
