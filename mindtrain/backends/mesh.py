"""How FSDP's ranks are arranged.

Ranks count up through replicas, then rows of data, then context, then tensor. So the ranks that
talk most are neighbours. The expert axis is laid over the same ranks, whose tokens all differ.

Every element of a parameter lives on one rank of each replica. A parameter that an axis splits is
sharded over the ranks that have the same part of it, and any other over the whole replica.
"""

import importlib
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard

from mindtrain.backends.collectives import GroupAxis
from mindtrain.errors import ConfigError
from mindtrain.model.layout import Layout
from mindtrain.model.spec import ModelSpec
from mindtrain.transforms.mesh.axes import Axes, Split, split_of
from mindtrain.transforms.mesh.plan import counts_to_divide

_FSDP_TYPES = "torch.distributed.fsdp._fully_shard._fsdp_common"


@dataclass(frozen=True)
class MeshShape:
    replicas: int
    shards: int  # the ranks of a replica
    context: int
    tensor: int
    expert: int

    @property
    def axis_sizes(self) -> dict[str, int]:
        """Of the axes in use."""
        return {axis: size for axis in Axes._fields if (size := getattr(self, axis)) > 1}

    @property
    def planned_axes(self) -> Axes:
        return Axes(*(GroupAxis(getattr(self, axis), rank=0) for axis in Axes._fields))

    def validate(self, spec: ModelSpec, length: int) -> None:
        ranks = "ranks of a node" if self.replicas > 1 else "ranks"
        for axis in sorted(self.axis_sizes, key=lambda axis: axis != "tensor"):
            size, counts = getattr(self, axis), {ranks: self.shards}
            if axis == "context":
                name = f"{ranks} left by --tensor-parallel" if self.tensor > 1 else ranks
                counts = {name: self.shards // self.tensor, "row length": length}
            counts |= counts_to_divide(spec, axis, self.tensor)
            if failed := [f"the {name} ({n})" for name, n in counts.items() if n % size]:
                common = math.gcd(*counts.values())
                sizes = ", ".join(str(n) for n in range(1, common + 1) if common % n == 0)
                launch = " For more, start several ranks with torchrun." if self.shards == 1 else ""
                raise ConfigError(
                    f"--{axis}-parallel {size} does not divide {' or '.join(failed)}. "
                    f"These sizes do: {sizes}.{launch}"
                )
        splits_parameters = self.tensor * self.expert > 1
        if splits_parameters and not hasattr(_fsdp_types(), "ShardPlacementResult"):
            raise ConfigError(
                f"--tensor-parallel and --expert-parallel need a newer FSDP than torch "
                f'{torch.__version__} has. Run: pip install "torch>=2.13"'
            )

    def layout(self, shape: torch.Size, split: Split | None, rank: int) -> Layout:
        """The part of a parameter that this rank holds."""
        parts = getattr(self, split.axis) if split else 1
        shard, part = divmod(rank % self.shards, parts)
        held = split.layout(shape, part, parts) if split else Layout.whole(shape)
        rows = sum(box.size[0] for box in held.boxes)
        each = -(-rows // (self.shards // parts)) * (held.numel // max(rows, 1))
        return held.part(shard * each, (shard + 1) * each)


class Mesh:
    """The process groups. Making them is collective."""

    def __init__(self, shape: MeshShape, device_type: str) -> None:
        replicas = {"replicate": shape.replicas} if shape.replicas > 1 else {}

        def make(**sizes: int) -> DeviceMesh:
            sizes = replicas | sizes
            return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        self.whole = make(shard=shape.shards)  # FSDP's, for the parameters that no axis splits
        self._mesh_infos: dict[str, Any] = {}
        axes = shape.planned_axes._asdict()
        for axis, size in shape.axis_sizes.items():
            inner = {axis: size}
            if axis == "context" and shape.tensor > 1:
                inner["tensor"] = shape.tensor
            mesh = make(shard=shape.shards // math.prod(inner.values()), **inner)
            axes[axis] = GroupAxis.over(mesh.get_group(axis))
            if axis != "context":
                self._mesh_infos[axis] = _mesh_info(mesh[(*replicas, "shard")])
        self.axes = Axes(**axes)

    def placement(self, parameter: torch.nn.Parameter) -> Any:
        """FSDP's `shard_placement_fn`."""
        if split := split_of(parameter):
            return _fsdp_types().ShardPlacementResult(Shard(0), self._mesh_infos[split.axis])
        return None


def _mesh_info(mesh: DeviceMesh) -> Any:
    if mesh.ndim == 1:
        return _fsdp_types().FSDPMeshInfo(mesh, shard_mesh_dim=0)
    return _fsdp_types().HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)


def _fsdp_types() -> Any:
    """`fully_shard` documents these, but torch does not export them."""
    return importlib.import_module(_FSDP_TYPES)
