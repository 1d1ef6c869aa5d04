"""The feed-forward half of a mixture-of-experts block."""

import torch
from torch import Tensor, nn

from mindtrain.kernels.attention import AttentionContext
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.grouped import group_ends, grouped_linear, reorder
from mindtrain.kernels.linear import working_weight
from mindtrain.kernels.router import fp32_matmul
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt import MLP, activate, make_norm


class MixtureOfExperts(nn.Module):
    """Experts are stacked, so one that gets no token still gets a (zero) gradient."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        experts, hidden, width = config.num_experts, config.hidden_size, config.ffn_width
        self.norm = make_norm(config)
        self.router = nn.Parameter(torch.empty(experts, hidden))
        self.up = nn.Parameter(torch.empty(experts, config.up_width, hidden))
        self.down = nn.Parameter(torch.empty(experts, hidden, width))
        # Several shared experts add up to one wider MLP.
        self.shared = MLP(config, config.shared_experts * width) if config.shared_experts else None

    def forward(
        self, x: Tensor, context: AttentionContext, kernels: Kernels
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output, and the statistics [balance loss, tokens of each expert...]."""
        x = self.norm(x, kernels)
        scores = fp32_matmul(x.flatten(0, 1), self.router.T, kernels)
        probabilities = scores.softmax(dim=-1).unflatten(0, x.shape[:2])
        weights, chosen = probabilities.topk(self.config.experts_per_token)  # [rows, length, k]
        if self.config.routing_is_normalized:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        experts = torch.arange(self.config.num_experts, device=x.device)
        visits = (chosen[..., None] == experts).sum(dim=2)  # [rows, length, experts]

        outputs = self._run_experts(x, chosen, visits.sum(dim=(0, 1)), kernels)
        # Without the dtype, CUDA's autocast would first copy every output to fp32.
        mixed = (outputs * weights[..., None].to(outputs.dtype)).sum(dim=2, dtype=outputs.dtype)
        if self.shared is not None:
            mixed = mixed + self.shared(x, kernels)
        if context.balance_mask is None:
            return mixed, None
        return mixed, self.router_stats(probabilities, visits, context.balance_mask, kernels)

    def _run_experts(self, x: Tensor, chosen: Tensor, load: Tensor, kernels: Kernels) -> Tensor:
        """Each chosen expert's output for each token: [rows, length, k, hidden]."""
        order = chosen.flatten().argsort(stable=True)
        places = order.argsort()
        tokens = reorder(x.flatten(0, 1), order // chosen.shape[-1], places)
        outputs = self.apply_experts(tokens, load, kernels)
        return reorder(outputs, places, order).unflatten(0, chosen.shape)

    def apply_experts(self, tokens: Tensor, load: Tensor, kernels: Kernels) -> Tensor:
        """The tokens are sorted by expert, and `load` says how many each expert has."""
        ends = group_ends(load, kernels)
        inner = grouped_linear(tokens, working_weight(self, "up"), ends, kernels)
        inner = activate(inner, self.config.activation, kernels)
        return grouped_linear(inner, working_weight(self, "down"), ends, kernels)

    def router_stats(
        self, probabilities: Tensor, visits: Tensor, balance_mask: Tensor, kernels: Kernels
    ) -> Tensor:
        # The loss is per document and ignores padding, so batching and packing do not change it.
        lengths = balance_mask.sum(dim=2, keepdim=True).clamp(min=1)
        load = fp32_matmul(balance_mask, visits, kernels)  # [rows, documents, experts]
        share = load / (lengths * self.config.experts_per_token)
        wanted = fp32_matmul(balance_mask, probabilities, kernels)
        balance = self.config.num_experts * (share * wanted / lengths).sum()
        return torch.cat((balance[None], load.sum(dim=(0, 1))))
