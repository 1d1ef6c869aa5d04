"""Reading and writing ZeRO's partitioned state by parameter.

DeepSpeed's own checkpoints are tied to a stage and a rank count, and its universal ones lose
weight decay groups. Every private name of DeepSpeed's that mindtrain uses is in PRIVATE_NAMES.
"""

import itertools
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.backends.world import World
from mindtrain.checkpoint.tensors import optimizer_key, weight_key
from mindtrain.optim.base import OptimizerSpec, parameters_of

PRIVATE_NAMES = (
    "deepspeed.ops:__compatible_ops__",
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._relink_hp_params_optimizer_state",
    "deepspeed.runtime.bf16_optimizer:BF16_Optimizer._relink_hp_params_optimizer_state",
    "deepspeed.runtime.zero.partition_parameters:Init.ds_active_sub_modules",  # on parameters
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.fp32_partitioned_groups_flat",
)


class ZeroState:
    """The optimizer sees only flat partitions. Its scalars, such as `step`, are alike in all."""

    def __init__(self, engine: Any, world: World, spec: OptimizerSpec) -> None:
        self._world, self._spec, self._stage3 = world, spec, engine.zero_optimization_stage() == 3
        self._parameters = {n: p for n, p in engine.module.named_parameters() if p.requires_grad}
        self.frozen: dict[str, Tensor] = {}  # on the first rank's host
        self._zero, self._optimizer = engine.optimizer, engine.optimizer.optimizer
        if self._stage3:
            self._flats = self._zero.fp32_partitioned_groups_flat
        else:
            self._flats = parameters_of(self._optimizer)
        spec.allocate_state(self._optimizer, self._flats)

    def _linked_slots(self) -> Mapping[str, Tensor]:
        """Lets DeepSpeed find each parameter's state. Returns the first partition's."""
        if not self._stage3:  # else, with two groups, reading raises on one rank and hangs another
            self._zero._relink_hp_params_optimizer_state()
        return self._spec.export(self._optimizer, self._flats[0])

    def export(self) -> Iterator[tuple[str, Tensor]]:
        from deepspeed import utils

        slots = self._linked_slots()
        yield from ((weight_key(name), weight) for name, weight in self.frozen.items())
        for name, parameter in self._parameters.items():
            yield weight_key(name), utils.safe_get_full_fp32_param(parameter).detach().cpu()
            for slot, value in slots.items():
                if value.dim():
                    value = utils.safe_get_full_optimizer_state(parameter, slot)
                yield optimizer_key(name, slot), value.cpu()

    def set_master_weight(self, parameter: nn.Parameter, whole: Tensor) -> None:
        from deepspeed import utils

        if self._stage3:
            utils.safe_set_local_fp32_param(parameter, self._partition(whole))
        else:
            utils.safe_set_full_fp32_param(parameter, whole)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        from deepspeed import utils

        def scalar_or_zeros(flat: Tensor, slot: str) -> Tensor | None:
            saved = state.get(optimizer_key(next(iter(self._parameters)), slot))
            return torch.zeros(()).expand_as(flat) if saved is not None and saved.dim() else saved

        for flat in self._flats:  # this makes any state that is missing, and sets the scalars
            self._spec.restore(self._optimizer, flat, partial(scalar_or_zeros, flat), Tensor.copy_)
        slots = [slot for slot, value in self._linked_slots().items() if value.dim()]
        for (name, parameter), slot in itertools.product(self._parameters.items(), slots):
            moment = state[optimizer_key(name, slot)]
            if self._stage3:
                utils.safe_set_local_optimizer_state(parameter, self._partition(moment), slot)
            else:
                utils.safe_set_full_optimizer_state(parameter, moment, slot)

    def _partition(self, whole: Tensor) -> Tensor:
        """Stage 3's own `safe_set_full_*` fail on a size that the ranks do not divide."""
        padded = F.pad(whole.flatten(), (0, -whole.numel() % self._world.size))
        return padded.chunk(self._world.size)[self._world.rank]
