"""FSDP2: parameters, gradients and optimizer state sharded, and a block gathered at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor

from mindtrain.backends.base import Footprint, Sizes
from mindtrain.backends.process_group import norm_over_ranks, require_process_group
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.errors import ConfigError
from mindtrain.model.layout import Layout
from mindtrain.model.spec import WeightSource, load_share
from mindtrain.objectives.language_model import Forward


class FSDPBackend(TorchBackend):
    def validate(self) -> None:
        super().validate()
        self._validate_distributed("offload", "hybrid_shard", cuts_matrices=True)
        if self.config.offload == "optimizer":
            raise ConfigError(
                "FSDP offloads parameters and optimizer together. Use --offload all, or "
                "--backend deepspeed for the optimizer alone."
            )
        if self.world.size % self._shards or len(set(self.world.gather(self._shards))) > 1:
            raise ConfigError("--hybrid-shard needs as many ranks on every node. Leave it out.")

    @property
    def _shards(self) -> int:
        return self.world.node_size if self.config.hybrid_shard else self.world.size

    def native_options(self) -> dict[str, Any]:
        replicas, count = self.world.size // self._shards, self.job.accumulation
        across = ", set_requires_all_reduce on the last" if replicas > 1 else ""
        return super().native_options() | {
            "accumulation": f"{count} × reduce-scatter into the sharded .grad{across}",
            "precision": f"MixedPrecisionPolicy(param_dtype={self.dtype}, "
            "reduce_dtype=torch.float32)",
            "sharding": f"fully_shard per block, {replicas} replica(s) × {self._shards} shard(s)",
            "offload": "CPUOffloadPolicy" if self.config.offload == "all" else "off",
        }

    def footprint(self) -> Footprint:
        sizes, width = Sizes(self.job.model), self.dtype.itemsize
        weights, trained = (4 * count / self._shards for count in (sizes.total, sizes.trained))
        resident = not (self.config.offload == "all" and self.world.device.type != "cpu")
        share = sizes.trained / sizes.total
        return Footprint(
            weights=weights * resident,
            gradients=trained * resident,
            optimizer=2 * trained * resident,
            # It holds the root, this block with its gradient, the next, and a reduce-scatter.
            buffers=width * (sizes.root + 2 * sizes.block) + (width + 4) * sizes.block * share,
            late_buffers=width * sizes.root + 4 * sizes.trained_root + 4 * sizes.block * share,
            host=0 if resident else weights + 3 * trained,
            sharded=True,
            casts_weights=True,
        )

    def _load_weights(self, weights: WeightSource) -> None:
        require_process_group(self.world)
        device, replicas = self.world.device, self.world.size // self._shards
        shape = {"replicate": replicas} if replicas > 1 else {}
        shape["shard"] = self._shards
        mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        self._shard_mesh = mesh["shard"]
        offloading = self.config.offload == "all"
        offload = (
            CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloading else OffloadPolicy()
        )
        # Casting the blocks' inputs would round the RoPE table.
        precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)

        for module in (*self.blocks, self.model):
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        self.model.to_empty(device="cpu" if offloading else device)
        for name, parameter in self.model.named_parameters():
            layout = self._layout(name, self.world.rank)
            load_share(weights, name, layout, _local(parameter.detach()))

    def _layout(self, name: str, rank: int) -> Layout:
        shape = self.job.model.parameters[name].shape
        each, shard = -(-shape[0] // self._shards) * shape[1:].numel(), rank % self._shards
        return Layout.whole(shape).part(shard * each, (shard + 1) * each)

    @property
    def _shard_ranks(self) -> range:
        first = self.world.rank - self.world.rank % self._shards
        return range(first, first + self._shards)

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        # Turning off the reduce-scatter too would leave whole gradients on every rank.
        if self._shards < self.world.size:
            self.wrapped.set_requires_all_reduce(last)
        return nullcontext()

    def _copied_weights(self) -> list[str]:
        return []  # it gathers them in 16 bits

    def _precision(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _local_gradients(self) -> list[Tensor]:
        return [_local(gradient) for gradient in super()._local_gradients()]

    def _global_norm(self, local_norm: Tensor) -> Tensor:
        return norm_over_ranks(local_norm.to(self.world.device), self._shard_mesh.get_group())

    @contextmanager
    def inference(self) -> Iterator[Forward]:
        with super().inference() as model:
            yield model
        self.wrapped.reshard()  # the root stays gathered until a backward pass

    def _whole(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            tensor = tensor.to(self.world.device).full_tensor()  # type: ignore[attr-defined]
        return tensor.cpu()

    def _fill(self, tensor: Tensor, whole: Tensor) -> None:
        if isinstance(tensor, DTensor):
            rows, shard = -(-len(whole) // self._shards), self._shard_mesh.get_local_rank()
            whole = whole[shard * rows : (shard + 1) * rows]
        _local(tensor).copy_(whole)


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
