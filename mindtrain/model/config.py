"""The architecture of a GPT. The defaults are the minimind2-small preset."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting

# The usual values of rope_fast_turns and rope_slow_turns.
USUAL_TURNS = {"yarn": (32, 1), "llama3": (4, 1)}

_NEEDS = {
    "global_layers": "sliding_window",
    "local_rope_base": "sliding_window",
    "rope_fast_turns": "rope_scaling",
    "rope_slow_turns": "rope_scaling",
    "rope_attention_factor": "rope_scaling",
}


def pad_to_tile(size: int) -> int:
    """Matrix products are fastest on multiples of 64."""
    return -(-size // 64) * 64


@dataclass(frozen=True)
class ModelConfig:
    preset: str = setting("minimind2-small", "the preset that the other model settings override")
    model_type: str | None = setting(None, "transformers' architecture that an export prefers")
    vocab_size: int = setting(6400, "size of the tokenizer to train", at_least=1)
    hidden_size: int = setting(512, "width of the residual stream", at_least=1)
    num_layers: int = setting(8, "number of blocks", at_least=1)
    num_heads: int = setting(8, "query heads", at_least=1)
    num_kv_heads: int | None = setting(2, "key and value heads; null: one per query", at_least=1)
    head_size: int | None = setting(None, "default: hidden_size / num_heads", at_least=1)
    ffn_size: int | None = setting(None, "default: from ffn_ratio", at_least=1)
    ffn_ratio: float = setting(8 / 3, "ffn_size / hidden_size, before padding to 64", above=0)
    activation: Literal["swiglu", "geglu", "relu", "gelu"] = setting(
        "swiglu", "gelu and geglu have the tanh form"
    )
    norm: Literal["rms", "layer"] = setting("rms", "RMSNorm or LayerNorm")
    norm_eps: float = setting(1e-5, "epsilon of every norm", above=0)
    qk_norm: bool = setting(False, "RMSNorm on each head's query and key")
    post_norm: bool = setting(False, "a norm on the output of each residual branch too")
    scale_embedding: bool = setting(False, "multiply the embeddings by sqrt(hidden_size)")
    score_divisor: int | None = setting(
        None, "attention scores are divided by its square root; default: head_size", at_least=1
    )
    sliding_window: int | None = setting(
        None, "a token attends to so many, itself included; default: all", at_least=1
    )
    global_layers: tuple[int, ...] = setting((), "layers without the sliding window, from 0")
    positions: Literal["rope", "learned"] = setting("rope", "position encoding")
    max_positions: int = setting(32768, "the longest sequence that the model takes", at_least=2)
    rope_base: float = setting(1e6, "base of RoPE's frequencies", above=0)
    local_rope_base: float | None = setting(
        None, "the base in layers with the sliding window, which are then not stretched", above=0
    )
    no_rope_layers: tuple[int, ...] = setting((), "layers without RoPE, from 0")
    rope_scaling: float | None = setting(None, "stretches RoPE so many times", above=1)
    rope_type: Literal["yarn", "llama3", "linear"] = setting("yarn", "how RoPE is stretched")
    rope_original_length: int | None = setting(
        None, "the length that is stretched; default: the trained length", at_least=2
    )
    rope_fast_turns: float | None = setting(
        None, "frequencies with more turns in that length are kept; default: 32, llama3 4", above=0
    )
    rope_slow_turns: float | None = setting(
        None, "those with fewer are fully stretched; default: 1", above=0
    )
    rope_attention_factor: float | None = setting(
        None, "YaRN scales queries and keys by it; default: 1 + 0.1 ln(rope_scaling)", above=0
    )
    trained_length: int | None = setting(
        None, "the longest rows that the first weights have seen; default: their own", at_least=1
    )
    is_base: bool = setting(False, "the first weights are known to have seen no conversations")
    qkv_bias: bool = setting(False, "bias on queries, keys and values")
    attention_bias: bool = setting(False, "bias on the attention output")
    ffn_bias: bool = setting(False, "biases in the feed-forward layers")
    head_bias: bool = setting(False, "bias on the output head")
    tie_head: bool = setting(True, "the output head shares the embedding's weights")
    dropout: float = setting(0.0, "on the embedding and each residual branch", at_least=0, below=1)
    init_std: float | None = setting(
        None, "of the initial weights; default: 0.5 / sqrt(hidden_size)", above=0
    )
    embedding_std: float | None = setting(
        None, "of the initial embedding; default: as the other weights", above=0
    )
    zero_init: bool = setting(
        False, "the blocks' output projections start at zero, as does a head that is not tied"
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
        if self.rope_turns[0] <= self.rope_turns[1]:
            raise ConfigError("model.rope_fast_turns must be above model.rope_slow_turns.")
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise ConfigError(f"model.{name} needs model.{needed}.")
        if self.positions != "rope" and (self.no_rope_layers or self.local_rope_base):
            raise ConfigError("model.no_rope_layers and model.local_rope_base need RoPE.")
        for layer in (*self.global_layers, *self.no_rope_layers):
            if not 0 <= layer < self.num_layers:
                raise ConfigError(
                    f"model.global_layers or model.no_rope_layers names layer {layer}, and this "
                    f"model's are 0 to {self.num_layers - 1}."
                )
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
    def is_gated(self) -> bool:
        return self.activation in ("swiglu", "geglu")

    @property
    def up_width(self) -> int:
        """The gate and up projections are one matrix, with the gate's rows first."""
        return 2 * self.ffn_width if self.is_gated else self.ffn_width

    @property
    def active_ffn_width(self) -> int:
        """The up and down widths together, over the experts that one token visits."""
        visited = self.experts_per_token + self.shared_experts if self.use_moe else 1
        return (self.up_width + self.ffn_width) * visited

    @property
    def block_parameters(self) -> int:
        """The weights that one token meets in the blocks' matrices."""
        attention = 2 * (self.num_heads + self.kv_heads) * self.head_width
        return self.num_layers * self.hidden_size * (attention + self.active_ffn_width)

    @property
    def score_scale(self) -> float:
        return (self.score_divisor or self.head_width) ** -0.5

    def window_of(self, layer: int) -> int | None:
        return None if layer in self.global_layers else self.sliding_window

    @property
    def rope_turns(self) -> tuple[float, float]:
        fast, slow = USUAL_TURNS.get(self.rope_type, USUAL_TURNS["yarn"])
        return self.rope_fast_turns or fast, self.rope_slow_turns or slow

    @property
    def stretched_length(self) -> int:
        return int((self.rope_scaling or 0) * (self.rope_original_length or 0))

    @property
    def kernel_needs(self) -> dict[str, Any]:
        """What the model needs kernels for, as the fields of a Workload."""
        return {
            "head_width": self.head_width,
            "expert_sizes": (self.hidden_size, self.ffn_width) if self.use_moe else (),
            "has_rope": self.positions == "rope",
            "has_rms_norm": self.norm == "rms" or self.qk_norm,
            "has_swiglu": self.activation == "swiglu",
            "has_window": self.sliding_window is not None,
        }

    @property
    def reach(self) -> int:
        """The longest text that the weights can be expected to follow."""
        trained = self.trained_length or self.max_positions
        return min(self.max_positions, max(self.stretched_length, trained))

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
FREE_SETTINGS = (
    *("preset", "dropout", "balance_weight", "trained_length"),
    *("init_std", "embedding_std", "zero_init"),
)
# A new run may change these in a model with RoPE, to extend its context.
CONTEXT_SETTINGS = (
    "max_positions",
    "rope_scaling",
    "rope_type",
    "rope_original_length",
    "rope_fast_turns",
    "rope_slow_turns",
    "rope_attention_factor",
)
