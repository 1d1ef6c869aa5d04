"""The attention half of a block."""

from torch import Tensor, nn

from mindtrain.kernels.attention import AttentionContext, attend
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.rope import rotate
from mindtrain.model.config import ModelConfig
from mindtrain.model.linear import Linear
from mindtrain.model.norm import RMSNorm, make_norm


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.heads = [config.num_heads, config.kv_heads, config.kv_heads]
        width = config.head_width
        self.norm = make_norm(config)
        parts = {
            f"{role}_proj": count * width for role, count in zip("qkv", self.heads, strict=True)
        }
        self.qkv = Linear(config, config.hidden_size, parts, config.qkv_bias)
        self.q_norm = RMSNorm(width, config.norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(width, config.norm_eps) if config.qk_norm else None
        self.out = Linear(
            config, parts["q_proj"], {"o_proj": config.hidden_size}, config.attention_bias
        )

    def forward(self, x: Tensor, context: AttentionContext, kernels: Kernels) -> Tensor:
        fused = self.qkv(self.norm(x, kernels), kernels).unflatten(-1, (sum(self.heads), -1))
        q, k, v = fused.split(self.heads, dim=2)  # [rows, length, heads, head_width]
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, kernels), self.k_norm(k, kernels)
        if context.rope is not None:
            q, k = rotate(q, context.rope, kernels), rotate(k, context.rope, kernels)
            v = v.contiguous()  # as a view, it would keep the unrotated q and k alive
        # Read only with a cache, or each layer would need a compiled graph of its own.
        layer = self.layer if context.kv_cache else 0
        return self.out(attend(q, k, v, context, kernels, layer).flatten(2), kernels)
