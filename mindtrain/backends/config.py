"""How a step is executed. These settings change memory and time, not the recipe."""

from dataclasses import dataclass
from typing import Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting

BACKENDS = {
    "single": "mindtrain.backends.single:SingleBackend",
    "ddp": "mindtrain.backends.ddp:DDPBackend",
    "fsdp": "mindtrain.backends.fsdp:FSDPBackend",
    "deepspeed": "mindtrain.backends.deepspeed:DeepSpeedBackend",
    "fairscale": "mindtrain.backends.fairscale:FairscaleBackend",
}
BLOCKWISE = "mindtrain.backends.blockwise:BlockwiseBackend"

Mode = Literal["none", "selective", "ffn", "attention", "block", "segments"]


@dataclass(frozen=True)
class BackendConfig:
    name: Literal[("auto", *BACKENDS)] = setting(  # type: ignore[valid-type]
        "auto", "what runs the training; auto follows the launcher"
    )
    device: str = setting("auto", "cuda, cuda:N, mps or cpu; auto: the first of these present")
    precision: Literal["fp32", "bf16", "fp16", "fp8"] = setting(
        "fp32", "of the matrix products; fp8 is bf16 with the blocks' products in fp8"
    )
    force_precision: bool = setting(False, "keep a precision where it is emulated, and so slow")
    tf32: bool = setting(False, "TensorFloat-32 for fp32 matrix products on CUDA")
    compile: bool = setting(False, "compile the blocks and the loss head")
    cuda_graphs: bool = setting(False, "replay compiled blocks as CUDA graphs, for small models")
    deterministic: bool = setting(False, "only kernels that repeat bit for bit on a GPU")
    grad_checkpointing: Mode = setting(
        "none", "what the backward pass recomputes instead of keeping"
    )
    recompute_layers: int | None = setting(
        None, "recompute only the first so many blocks; default: all", at_least=1
    )
    recompute_segments: int | None = setting(
        None, "groups of blocks for `segments`; default: layers // 4, and at least 2", at_least=1
    )
    zero_stage: int | None = setting(
        None, "DeepSpeed's; default: 2, or 3 with --offload all", at_least=0, at_most=3
    )
    offload: Literal["none", "optimizer", "all"] = setting(
        "none", "keep gradients and optimizer state, or the weights too, in host memory"
    )
    step_in_backward: bool = setting(
        False, "update each block as its backward pass ends; clipping then takes a second pass"
    )
    offload_activations: bool = setting(
        False, "keep the blocks' inputs in host memory, and run the MLP in tiles, for long rows"
    )
    hybrid_shard: bool = setting(False, "FSDP: shard within each node, replicate across nodes")
    context_parallel: int = setting(1, "FSDP: ranks that divide each row's tokens", at_least=1)
    tensor_parallel: int = setting(
        1, "FSDP: ranks that divide each row's heads, MLP width and vocabulary", at_least=1
    )
    expert_parallel: int = setting(1, "FSDP: ranks that divide the experts", at_least=1)
    deepspeed_config: str | None = setting(
        None, "keys to merge into DeepSpeed's config: a JSON file, JSON text or a YAML mapping"
    )
    rank_timeout: float = setting(
        600.0, "seconds until a rank that does not join, or hangs, ends the run", at_least=1
    )

    def __post_init__(self) -> None:
        check_fields(self, "backend")
        if self.cuda_graphs and not self.compile:
            raise ConfigError("--cuda-graphs replays compiled blocks. Add --compile.")
        if self.cuda_graphs and self.offload_activations:
            raise ConfigError("CUDA graphs cannot offload activations. Leave out --cuda-graphs.")
        if self.recompute_layers and self.grad_checkpointing == "none":
            raise ConfigError("--recompute-layers needs a mode. Add --grad-checkpointing.")
        if self.recompute_segments and self.grad_checkpointing != "segments":
            raise ConfigError("--recompute-segments needs --grad-checkpointing segments.")

    @property
    def is_unsharded(self) -> bool:
        """Whether the backend is one in which no library shards the state."""
        return self.name in ("single", "ddp")

    @property
    def is_blockwise(self) -> bool:
        """Whether mindtrain itself takes the blocks through their backward passes."""
        return self.is_unsharded and (self.step_in_backward or self.offload != "none")

    @property
    def row_ranks(self) -> int:
        """How many ranks work on the same rows."""
        return self.context_parallel * self.tensor_parallel

    def row_groups(self, devices: int) -> int:
        """How many groups of these devices each have rows of their own."""
        return max(1, devices // self.row_ranks)

    @property
    def mesh(self) -> dict[str, int]:
        """The mesh's switches that are on."""
        return {name: size for name in MESH_SWITCHES if (size := getattr(self, name)) > 1}


MESH_SWITCHES = ("context_parallel", "tensor_parallel", "expert_parallel")
# What each sharding switch needs, as flags, for the backends that refuse it.
SHARDING_SWITCHES = {
    "zero_stage": "--backend deepspeed",
    "offload": "--backend auto",
    "hybrid_shard": "--backend fsdp",
    "deepspeed_config": "--backend deepspeed",
    **dict.fromkeys(MESH_SWITCHES, "--backend fsdp"),
}
