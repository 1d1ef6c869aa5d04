"""ZeRO's flat partitions, seen as this rank's share of each parameter.

DeepSpeed's own checkpoints are tied to a stage and a rank count, and its universal ones lose
weight decay groups. Every private name of DeepSpeed's that mindtrain uses is in PRIVATE_NAMES.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mindtrain.backends.world import World
from mindtrain.model.layout import Layout
from mindtrain.model.spec import ModelSpec
from mindtrain.model.weights import WeightSource, load_share
from mindtrain.optim.base import Groups, parameters_of, restricted_to

PRIVATE_NAMES = (
    "deepspeed.ops:__compatible_ops__",
    "deepspeed.accelerator.abstract_accelerator:DeepSpeedAccelerator._torch_pin_memory",
    "deepspeed.runtime.zero.partition_parameters:Init.ds_tensor",  # on parameters
    "deepspeed.utils.mixed_precision_linkage:_hp_mapping",  # on parameters
    "deepspeed.runtime.zero.partition_parameters:Init.ds_active_sub_modules",  # on parameters
    "deepspeed.runtime.zero.partition_parameters:Init.partition_numel",  # on parameters
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.fp16_groups",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.fp32_partitioned_groups_flat",
)


class _Fragment(NamedTuple):
    """`numel` flat elements of a parameter from `start`, which are in `flat` from `offset`."""

    flat: Tensor
    offset: int
    start: int
    numel: int

    def of(self, like_flat: Tensor) -> Tensor:
        return like_flat.detach()[self.offset : self.offset + self.numel]


class Partitions(torch.optim.Optimizer):
    """What DeepSpeed takes for the optimizer, and fills with its flat fp32 partitions.

    The real one, `inner`, has a view of them for each parameter, which may be empty.
    """

    inner: torch.optim.Optimizer

    def __init__(self, groups: Groups) -> None:
        self._members = [list(group["params"]) for group in groups]
        super().__init__([{"params": members} for members in self._members], {"lr": 0.0})
        self.weights: dict[str, tuple[Tensor, Layout]] = {}
        self._views: dict[Tensor, dict[Tensor, _Fragment]] = {}  # by partition
        self._ranges: dict[Tensor, tuple[Layout, Tensor]] = {}  # each rank's start and stop

    def split(self, engine: Any, spec: ModelSpec, world: World) -> None:
        """Makes `weights`, once the engine has made its partitions."""
        fragments = dict(self._fragments(engine, world.rank))
        own = [(at.start, at.start + at.numel) for at in fragments.values()]
        ranges = dict(zip(fragments, torch.tensor(world.gather(own)).unbind(1), strict=True))
        for name, parameter in engine.module.named_parameters():
            whole = Layout.whole(spec.parameters[name].shape)
            if fragment := fragments.get(parameter):
                layout = whole.part(fragment.start, fragment.start + fragment.numel)
                view = nn.Parameter(fragment.of(fragment.flat))
                self._views.setdefault(fragment.flat, {})[view] = fragment
                self.weights[name] = view, layout
                self._ranges[view] = whole, ranges[parameter]
            else:  # The engine keeps no master copy of a frozen weight, so the hosts share one.
                each = -(-whole.numel // world.size)
                layout = whole.part(world.rank * each, (world.rank + 1) * each)
                self.weights[name] = torch.empty(layout.numel), layout

    def layouts(self, view: Tensor) -> list[Layout]:
        whole, ranges = self._ranges[view]
        return [whole.part(start, stop) for start, stop in ranges.tolist()]

    def load(self, weights: WeightSource) -> None:
        for name, (tensor, layout) in self.weights.items():
            load_share(weights, name, layout, tensor.detach())

    def _fragments(self, engine: Any, rank: int) -> Iterator[tuple[Tensor, _Fragment]]:
        if engine.zero_optimization_stage() == 3:  # each parameter is cut, and padded at its end
            zero = engine.optimizer
            for flat, members in zip(
                zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True
            ):
                offset = 0
                for parameter in members:
                    each = parameter.partition_numel()
                    count = max(0, min(each, parameter.ds_numel - rank * each))
                    yield parameter, _Fragment(flat, offset, rank * each, count)
                    offset += each
            return
        for flat, members in zip(parameters_of(self), self._members, strict=True):
            for parameter in members:  # these are laid end to end, and then cut
                if mapping := parameter._hp_mapping:
                    held, offset = mapping.lp_fragment_address, mapping.hp_fragment_address.start
                    yield parameter, _Fragment(flat, offset, held.start, held.numel)
                else:
                    yield parameter, _Fragment(flat, 0, 0, 0)

    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        """DeepSpeed calls this for one partition at a time, and on all ranks in the same order."""
        due = {view: at for flat in parameters_of(self) for view, at in self._views[flat].items()}
        for view, fragment in due.items():
            assert fragment.flat.grad is not None
            view.grad = fragment.of(fragment.flat.grad)
        with restricted_to(self.inner, due):
            self.inner.step()
        for view in due:
            view.grad = None
