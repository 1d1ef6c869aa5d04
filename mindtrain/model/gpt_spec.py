"""Our GPT as a ModelSpec: its initial weights, its parameters' roles, and what it costs."""

import functools
import math

import torch
from torch import Tensor, nn

from mindtrain.console import format_quantity
from mindtrain.kernels.choice import Kernels, Workload
from mindtrain.model.config import ModelConfig
from mindtrain.model.gpt import GPT, MLP, Attention, DenseFeedForward, LayerNorm, Linear, RMSNorm
from mindtrain.model.moe import MixtureOfExperts
from mindtrain.model.spec import ModelSpec, Role
from mindtrain.model.weights import WeightSource, weight_generator


class GPTSpec(ModelSpec):
    recomputation_modes = ("none", "selective", "ffn", "attention", "block", "segments")
    reads_working_copies = reads_stored_weights = has_chained_blocks = True
    needs_autocast = False

    def __init__(self, config: ModelConfig) -> None:
        make_ffn = MixtureOfExperts if config.use_moe else DenseFeedForward
        super().__init__(lambda _: GPT(config, make_ffn), "blocks", packing=True)
        self.config = config
        self.vocab_size, self.max_positions = config.vocab_size, config.max_positions
        self.costly_widths = (config.up_width, config.up_width * config.shared_experts)
        self.auxiliary_losses = {"balance_loss": config.balance_weight} if config.use_moe else {}
        self.has_identical_blocks = not config.global_layers
        self.supports_cuda_graphs = not config.use_moe
        self.fp8_sizes = {
            "hidden size": config.hidden_size,
            "feed-forward size": config.ffn_width,
            "queries' size": config.num_heads * config.head_width,
            "keys' and values' size": 2 * config.kv_heads * config.head_width,
        }

    def initial_weights(self, seed: int, std: float | None = None) -> WeightSource:
        if self.in_fp32:  # A quantized model lacks the parameters that it is made from.
            return gpt_spec(self.config).initial_weights(seed, std)

        def weight(name: str, shape: torch.Size) -> Tensor:
            owner, info = self._owner(name), self.parameters[name]
            parameter, scale = self._skeleton.get_parameter(name), std or self.config.initial_std
            if info.role == "vector":
                is_gain = isinstance(owner, RMSNorm | LayerNorm) and parameter is owner.weight
                return torch.full(shape, float(is_gain), device="cpu")
            is_output = info.role == "head"
            if info.block is not None and parameter in self._residual_projections(info.block):
                scale /= math.sqrt(2 * (info.block + 1))  # so the stream does not grow with depth
                is_output = True
            if is_output and self.config.zero_init:
                return torch.zeros(shape, device="cpu")
            if info.role == "embedding":
                scale = self.config.embedding_std or scale
            values = torch.empty(shape, device="cpu")
            return values.normal_(std=scale, generator=weight_generator(seed, name))

        return weight

    @property
    def embedding_shape(self) -> torch.Size:
        return torch.Size((self.config.vocab_size, self.config.hidden_size))

    @property
    def name(self) -> str:
        return self.config.preset

    def describe(self) -> str:
        config = self.config
        text = f"{format_quantity(config.num_layers, 'layer')} of width {config.hidden_size}"
        if config.use_moe:
            text += f", {config.experts_per_token} of {config.num_experts} experts"
        return text

    def workload(self, dtype: torch.dtype) -> Workload:
        return Workload(dtype, storage=self.storage, **self.config.kernel_needs)

    def flops_per_token(self, length: int) -> int:
        """Forward and backward, with causal attention counted by half and nothing recomputed."""
        config = self.config
        queries = config.num_heads * config.head_width
        products = config.block_parameters + config.hidden_size * config.vocab_size
        passes = 2 if self.names_with_role("adapter") else 3  # frozen: no weight gradient
        windows = (min(length, config.window_of(i) or length) for i in range(config.num_layers))
        spans = sum(2 * window - window**2 // length for window in windows)  # twice the mean keys
        return 2 * passes * products + 6 * queries * spans

    def matrix_rows(self, name: str) -> list[int]:
        owner, config = self._owner(name), self.config
        parent, rows = self._owner(name.rpartition(".")[0]), self.parameters[name].shape[:-1]
        if isinstance(parent, Attention) and isinstance(owner, Linear):
            return list(owner.projections.values())
        block = self.parameters[name].block or 0
        is_down = self._skeleton.get_parameter(name) in self._residual_projections(block)
        each = config.hidden_size if is_down else config.ffn_width  # one expert's gate, up or down
        return [each] * (rows.numel() // each)

    def projections(self, model: nn.Module) -> dict[nn.Linear, dict[str, int]]:
        halves = (m for m in model.modules() if isinstance(m, Attention | DenseFeedForward))
        return {m: m.projections for half in halves for m in half.modules() if type(m) is Linear}

    def _owner(self, name: str) -> nn.Module:
        return self._skeleton.get_submodule(name.rpartition(".")[0])

    def _residual_projections(self, index: int) -> set[Tensor]:
        """The matrices of a block whose outputs are added to the residual stream."""
        modules = list(self.blocks_of(self._skeleton)[index].modules())
        return {
            *(m.out.weight for m in modules if isinstance(m, Attention)),
            *(m.down.weight for m in modules if isinstance(m, MLP)),
            *(m.down for m in modules if isinstance(m, MixtureOfExperts)),
        }

    def _roles(self, model: nn.Module) -> dict[Tensor, Role]:
        assert isinstance(model, GPT)
        names = ("embedding", "embedding_codes", "positions")
        tables = [table for name in names if (table := getattr(model, name, None)) is not None]
        routers = [m.router for m in model.modules() if isinstance(m, MixtureOfExperts)]
        return {**dict.fromkeys(tables, "embedding"), **dict.fromkeys(routers, "router")}

    def _build_empty(self) -> nn.Module:
        with torch.device("meta"):
            return self.build(self.vocab_size)

    def _use_kernels(self, model: nn.Module, kernels: Kernels) -> None:
        assert isinstance(model, GPT)
        model.kernels = kernels


@functools.lru_cache(maxsize=32)
def gpt_spec(config: ModelConfig) -> GPTSpec:
    """Equal configs share a spec, and so the planner's cached traces."""
    return GPTSpec(config)


def parameter_shapes(config: ModelConfig) -> dict[str, torch.Size]:
    return {name: info.shape for name, info in gpt_spec(config).parameters.items()}
