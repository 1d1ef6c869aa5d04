"""The attention half of a block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.model.cache import LayerCache
from mindtrain.model.config import ModelConfig
from mindtrain.model.cpu_attention import CausalAttention
from mindtrain.model.linear import Linear
from mindtrain.model.norm import RMSNorm, make_norm
from mindtrain.model.packing import widen
from mindtrain.model.rope import rotate


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = [config.num_heads, config.kv_heads, config.kv_heads]
        width = config.head_width
        self.norm = make_norm(config)
        parts = {
            f"{role}_proj": count * width for role, count in zip("qkv", self.heads, strict=True)
        }
        self.qkv = Linear(config, config.hidden_size, parts, config.qkv_bias)
        self.q_norm = RMSNorm(width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(width, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = Linear(
            config, parts["q_proj"], {"o_proj": config.hidden_size}, config.attention_bias
        )

    def forward(
        self, x: Tensor, rope: Tensor | None, marks: Tensor | None, cache: LayerCache | None
    ) -> Tensor:
        fused = self.qkv(self.norm(x)).unflatten(-1, (sum(self.heads), -1))
        q, k, v = fused.split(self.heads, dim=2)  # [rows, length, heads, head_width]
        q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)  # autocast may widen them
        if rope is not None:
            # As a view, v would keep the unrotated q and k alive until the backward pass.
            q, k, v = rotate(q, rope), rotate(k, rope), v.contiguous()
        width = q.shape[-1]
        if marks is not None:
            q, k, v = widen(q, k, v, marks)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        return self.out(attend(q, k, v, width**-0.5).transpose(1, 2)[..., :width].flatten(2))


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal attention on [rows, heads, length, head_width]; the queries are the last keys."""
    if (
        q.device.type == "cpu"
        and any(x.requires_grad for x in (q, k, v))
        and q.shape[2] == k.shape[2]
    ):
        return CausalAttention.apply(q, k, v, scale)
    group = q.shape[1] // k.shape[1]
    if group > 1 and not _has_grouped_query_kernel(q):
        k, v, group = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1), 1
    queries, keys = q.shape[2], k.shape[2]
    mask = None
    if 1 < queries < keys:
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=queries == keys, scale=scale, enable_gqa=group > 1
    )


def _has_grouped_query_kernel(q: Tensor) -> bool:
    """Without one, SDPA would take its reference path, whose memory is quadratic in length."""
    if q.device.type != "cuda":
        return q.device.type == "cpu"
    # On CUDA that is flash attention: 16-bit inputs, Ampere or newer, and not in every build.
    return q.dtype != torch.float32 and _has_flash_attention(q.device.index)


@torch.compiler.assume_constant_result
def _has_flash_attention(index: int) -> bool:
    built_in = torch.backends.cuda.is_flash_attention_available()
    return built_in and torch.cuda.get_device_capability(index) >= (8, 0)
