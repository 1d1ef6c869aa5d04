"""Reading and writing ZeRO's partitioned state by parameter.

DeepSpeed's own checkpoints are tied to a stage and a rank count, and its universal ones lose
weight decay groups. Every private name of DeepSpeed's that mindtrain uses is in PRIVATE_NAMES.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from mindtrain.backends.world import World
from mindtrain.checkpoint import keys
from mindtrain.optim.optimizers import zero_state

PRIVATE_NAMES = (
    "deepspeed.ops:__compatible_ops__",
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer._relink_hp_params_optimizer_state",
    "deepspeed.runtime.bf16_optimizer:BF16_Optimizer._relink_hp_params_optimizer_state",
    "deepspeed.runtime.zero.partition_parameters:Init.ds_active_sub_modules",  # on parameters
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3.fp32_partitioned_groups_flat",
)
_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroState:
    def __init__(self, engine: Any, world: World) -> None:
        """Creates Adam's state on the flat partitions, so that it can be read and written."""
        self._world, self._stage3 = world, engine.zero_optimization_stage() == 3
        self._parameters = {n: p for n, p in engine.module.named_parameters() if p.requires_grad}
        self.frozen: dict[str, Tensor] = {}  # on the first rank's host
        zero, adam = engine.optimizer, engine.optimizer.optimizer
        if self._stage3:
            flats = zero.fp32_partitioned_groups_flat
        else:
            flats = [flat for group in adam.param_groups for flat in group["params"]]
        adam.state.update({flat: zero_state(flat) for flat in flats})
        self._steps = [adam.state[flat]["step"] for flat in flats]
        if not self._stage3:  # else, with two groups, reading raises on one rank and hangs another
            zero._relink_hp_params_optimizer_state()

    def export(self) -> Iterator[tuple[str, Tensor]]:
        from deepspeed import utils

        yield from ((keys.weight(name), weight) for name, weight in self.frozen.items())
        for name, parameter in self._parameters.items():
            yield keys.weight(name), utils.safe_get_full_fp32_param(parameter).detach().cpu()
            yield keys.optimizer(name, "step"), self._steps[0].cpu()
            for slot in _MOMENTS:
                moment = utils.safe_get_full_optimizer_state(parameter, slot)
                yield keys.optimizer(name, slot), moment.cpu()

    def set_master_weight(self, parameter: nn.Parameter, whole: Tensor) -> None:
        from deepspeed import utils

        if self._stage3:
            utils.safe_set_local_fp32_param(parameter, self._partition(whole))
        else:
            utils.safe_set_full_fp32_param(parameter, whole)

    def restore(self, state: Mapping[str, Tensor]) -> None:
        from deepspeed import utils

        for name, parameter in self._parameters.items():
            for slot in _MOMENTS:
                moment = state[keys.optimizer(name, slot)]
                if self._stage3:
                    utils.safe_set_local_optimizer_state(parameter, self._partition(moment), slot)
                else:
                    utils.safe_set_full_optimizer_state(parameter, moment, slot)
        for step in self._steps:
            step.copy_(state[keys.optimizer(name, "step")])

    def _partition(self, whole: Tensor) -> Tensor:
        """Stage 3's own `safe_set_full_*` fail on a size that the ranks do not divide."""
        padded = F.pad(whole.flatten(), (0, -whole.numel() % self._world.size))
        return padded.chunk(self._world.size)[self._world.rank]
