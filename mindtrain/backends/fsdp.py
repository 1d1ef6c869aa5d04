"""FSDP2: parameters, gradients and optimizer state sharded, and a block gathered at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from mindtrain.backends.base import Update, validate_fp8
from mindtrain.backends.config import MESH_SWITCHES
from mindtrain.backends.footprint import Footprint, Sizes
from mindtrain.backends.fsdp_footprint import fsdp_footprint
from mindtrain.backends.matrices import Sharded
from mindtrain.backends.mesh import Mesh, MeshShape
from mindtrain.backends.process_group import norm_over_ranks, require_process_group
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.errors import ConfigError
from mindtrain.model.layout import Layout
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource, load_share
from mindtrain.objectives.language_model import Forward
from mindtrain.optim.sharding import Sharding
from mindtrain.transforms.mesh.axes import split_of
from mindtrain.transforms.mesh.plan import on_mesh


class FSDPBackend(TorchBackend):
    _mesh: Mesh | None = None  # until `setup`

    def validate(self) -> None:
        super().validate()
        self._validate_distributed("offload", "hybrid_shard", *MESH_SWITCHES, cuts_matrices=True)
        if self.config.offload == "optimizer":
            raise ConfigError(
                "FSDP offloads parameters and optimizer together. Use --offload all, or "
                "--backend deepspeed for the optimizer alone."
            )
        if self.world.size % self._shards or len(set(self.world.gather(self._shards))) > 1:
            raise ConfigError("--hybrid-shard needs as many ranks on every node. Leave it out.")
        self._shape.validate(self.job.model, self.job.length)
        if self.job.model.is_quantized and self._shape.tensor * self._shape.expert > 1:
            raise ConfigError(
                "--tensor-parallel and --expert-parallel cannot divide quantized matrices. Leave "
                "them out, or use --param-dtype bf16 in place of --quantize-base."
            )
        if self.job.model.is_quantized and torch.__version__ < "2.13":
            raise ConfigError(
                f"The FSDP of torch {torch.__version__} cannot gather quantized weights. Run: "
                'pip install "torch>=2.13", or use --backend ddp.'
            )
        if self.config.precision == "fp8":
            validate_fp8(self.local_model)

    @property
    def _shape(self) -> MeshShape:
        sizes = (getattr(self.config, name) for name in MESH_SWITCHES)
        return MeshShape(self.world.size // self._shards, self._shards, *sizes)

    @property
    def local_model(self) -> ModelSpec:
        return on_mesh(self.job.model, self._mesh.axes if self._mesh else self._shape.planned_axes)

    @property
    def _shards(self) -> int:
        return self.world.node_size if self.config.hybrid_shard else self.world.size

    def native_options(self) -> dict[str, Any]:
        replicas, count = self.world.size // self._shards, self.job.accumulation
        across = ", set_requires_all_reduce on the last" if replicas > 1 else ""
        axes = " × ".join(f"{axis} {size}" for axis, size in self._shape.axis_sizes.items())
        return super().native_options() | {
            "accumulation": f"{count} × reduce-scatter into the sharded .grad{across}",
            "precision": f"MixedPrecisionPolicy(param_dtype={self.dtype}, "
            "reduce_dtype=torch.float32)",
            "sharding": f"fully_shard per block, {replicas} replica(s) × {self._shards} shard(s)",
            "offload": "CPUOffloadPolicy" if self.config.offload == "all" else "off",
            **({"mesh": f"DeviceMesh with {axes}"} if axes else {}),
        }

    def footprint(self) -> Footprint:
        return fsdp_footprint(
            Sizes(self.job.model, self.dtype.itemsize),
            Sizes(self.local_model, self.dtype.itemsize),
            stored=(self.job.model.count_bytes(), self.job.model.count_bytes(trained_only=True)),
            shards=self._shards,
            width=self.dtype.itemsize,
            state=self.job.optimizer.state_bytes(self.job.model, self.kernels, self._shards),
            accumulates=self.job.accumulation > 1,
            offloads=self.config.offload == "all",
            is_cuda=self.world.device.type == "cuda",
            gathers_matrices=self.job.optimizer.gathers_matrices,
        )

    def setup(self, weights: WeightSource) -> None:
        require_process_group(self.world)
        self._mesh = Mesh(self._shape, self.world.device.type)
        super().setup(weights)

    def _load_weights(self, weights: WeightSource) -> None:
        assert self._mesh
        device, mesh = self.world.device, self._mesh
        self._shard_mesh = mesh.whole["shard"]
        self._splits = {n: s for n, p in self.model.named_parameters() if (s := split_of(p))}
        offloading = self.config.offload == "all"
        offload = (
            CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloading else OffloadPolicy()
        )
        # Casting the blocks' inputs would round the RoPE table.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)

        for module in (*self.blocks, self.model):
            fully_shard(
                module,
                mesh=mesh.whole,
                shard_placement_fn=mesh.placement if self._splits else None,
                mp_policy=precision,
                offload_policy=offload,
            )
        self.model.to_empty(device="cpu" if offloading else device)
        for name, parameter in self.model.named_parameters():
            layout = self._layout(name, self.world.rank)
            load_share(weights, name, layout, _local(parameter.detach()))

    def _layout(self, name: str, rank: int) -> Layout:
        shape = self.job.model.parameters[name].shape
        return self._shape.layout(shape, self._splits.get(name), rank)

    @property
    def _shard_ranks(self) -> range:
        first = self.world.rank - self.world.rank % self._shards
        return range(first, first + self._shards)

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        # Turning off the reduce-scatter too would leave whole gradients on every rank.
        if self._shards < self.world.size:
            self.wrapped.set_requires_all_reduce(last)
        return nullcontext()

    @property
    def has_whole_weights(self) -> bool:
        return False

    def _copied_weights(self) -> list[str]:
        return []  # it gathers them in 16 bits

    def _precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _local_gradients(self) -> list[Tensor]:
        return [share.grad for share in self._shares.values() if share.grad is not None]

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        return norm_over_ranks(local_norm.to(self.world.device), self._shard_mesh.get_group())

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with super().inference() as model:
            yield model
        self.wrapped.reshard()  # the root stays gathered until a backward pass

    def _share_of(self, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(_local(parameter.detach()), parameter.requires_grad)

    def _sharding(self) -> Sharding:
        names: dict[Tensor, str] = {share: name for name, share in self._shares.items()}

        def layouts(share: Tensor) -> list[Layout]:
            return [self._layout(names[share], rank) for rank in self._shard_ranks]

        return Sharded(layouts, self.world.device, self._shard_mesh.get_group())

    def _round_sums(self) -> None:
        """FSDP adds to `.grad` by itself, so each gradient is taken from there as it arrives."""

        def take(name: str, parameter: Tensor) -> None:
            share, arrived, parameter.grad = shares[name], parameter.grad, None
            assert arrived is not None
            if arrived.is_cpu and device.type == "cuda":  # Older FSDPs leave its copy running.
                torch.cuda.current_stream(device).synchronize()
            share.grad = sums.add(name, share.grad, _local(arrived))

        shares, sums, device = self._shares, self._sums, self.world.device
        for name, parameter in self.parameters.items():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(partial(take, name))

    def step(self, lr: float) -> Update:
        for name, parameter in self.parameters.items():
            if parameter.grad is not None:
                self._shares[name].grad = _local(parameter.grad)
        # FSDP has averaged a split parameter's gradient over fewer ranks than the others'.
        for axis, size in self._shape.axis_sizes.items():
            shares = (self._shares[n] for n, split in self._splits.items() if split.axis == axis)
            if gradients := [share.grad for share in shares if share.grad is not None]:
                torch._foreach_div_(gradients, size)
        return super().step(lr)

    def _clear_gradients(self) -> None:
        for parameter in (*self.parameters.values(), *self._shares.values()):
            parameter.grad = None


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
