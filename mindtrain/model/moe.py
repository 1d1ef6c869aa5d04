"""The feed-forward half of a mixture-of-experts block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.model.autocast import compute_dtype
from mindtrain.model.config import ModelConfig
from mindtrain.model.grouped import group_ends, grouped_linear
from mindtrain.model.linear import working_weight
from mindtrain.model.mlp import MLP, activate, up_width
from mindtrain.model.norm import make_norm


class MixtureOfExperts(nn.Module):
    """Experts are stacked, so one that gets no token still gets a (zero) gradient."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        experts, hidden, width = config.num_experts, config.hidden_size, config.ffn_width
        self.norm = make_norm(config)
        self.router = nn.Parameter(torch.empty(experts, hidden))
        self.up = nn.Parameter(torch.empty(experts, up_width(config, width), hidden))
        self.down = nn.Parameter(torch.empty(experts, hidden, width))
        # Several shared experts add up to one wider MLP.
        self.shared = MLP(config, config.shared_experts * width) if config.shared_experts else None

    def forward(self, x: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output, and [the balance loss summed over sequences, tokens per expert...].

        members: [rows, sequences, length]; 1 where a real token belongs to a sequence.
        """
        x = self.norm(x)
        with torch.autocast(x.device.type, enabled=False):  # rounding would change the choice
            probabilities = F.linear(x.float(), self.router.float()).softmax(dim=-1)
        weights, chosen = probabilities.topk(self.config.experts_per_token)  # [rows, length, k]
        if self.config.routing_is_normalized:
            weights = weights / weights.sum(dim=-1, keepdim=True)
        experts = torch.arange(self.config.num_experts, device=x.device)
        visits = (chosen[..., None] == experts).sum(dim=2)  # [rows, length, experts]

        outputs = self._run_experts(x, chosen, visits.sum(dim=(0, 1)))
        mixed = (outputs * weights[..., None].to(outputs.dtype)).sum(dim=2)
        if self.shared is not None:
            mixed = mixed + self.shared(x)
        with torch.autocast(x.device.type, enabled=False):
            return mixed, self._routing_summary(probabilities, visits, members)

    def _run_experts(self, x: Tensor, chosen: Tensor, load: Tensor) -> Tensor:
        """Each chosen expert's output for each token: [rows, length, k, hidden]."""
        order = chosen.flatten().argsort(stable=True)
        ends = group_ends(load, compute_dtype(x))
        tokens = x.flatten(0, 1).index_select(0, order // chosen.shape[-1])
        inner = grouped_linear(tokens, working_weight(self, "up"), ends)
        inner = activate(inner, self.config.activation)
        outputs = grouped_linear(inner, working_weight(self, "down"), ends)
        return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape)

    def _routing_summary(self, probabilities: Tensor, visits: Tensor, members: Tensor) -> Tensor:
        # Per sequence and without padding, so that neither batching nor packing changes it.
        lengths = members.sum(dim=2, keepdim=True).clamp(min=1)
        load = members @ visits.float()  # [rows, sequences, experts]
        share = load / (lengths * self.config.experts_per_token)
        balance = self.config.num_experts * (share * (members @ probabilities) / lengths).sum()
        return torch.cat((balance[None], load.sum(dim=(0, 1))))
