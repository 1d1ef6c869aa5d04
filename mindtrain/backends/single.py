"""One device, with no process group."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from mindtrain.backends.base import Update
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.torch_backend import TorchBackend
from mindtrain.backends.world import World
from mindtrain.errors import ConfigError


def refuse_several_ranks(world: World) -> None:
    if world.size > 1:
        raise ConfigError(
            f"--backend single uses one device, but the launcher started {world.size} "
            "ranks. Use --backend ddp, or start without a launcher."
        )


class SingleBackend(TorchBackend):
    def validate(self) -> None:
        refuse_several_ranks(self.world)
        self._refuse_sharding_switches()
        super().validate()
        is_replayable = (
            self.job.model.supports_cuda_graphs and self.recomputation.mode != "segments"
        )
        if self.config.cuda_graphs and not is_replayable:
            raise ConfigError(
                "CUDA graphs cannot replay experts, recomputed segments or a model of your own. "
                "Leave out --cuda-graphs."
            )

    def native_options(self) -> dict[str, Any]:
        options = super().native_options()
        if not self.config.cuda_graphs:
            return options
        return options | {"graphs": 'torch.compile(mode="reduce-overhead") on each block'}

    def footprint(self) -> Footprint:
        whole = super().footprint()
        if not self.config.cuda_graphs:
            return whole
        # The graphs' own pool holds each gradient a second time.
        return replace(whole, persistent_gradients=whole.gradients, buffers=whole.gradients)

    def _wrap(self) -> Any:
        self.can_redo_step = not self.config.cuda_graphs
        if self.config.cuda_graphs:  # else .grad would be a graph's output, which a replay reuses
            for parameter in self.parameters.values():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        return self.model

    def _micro_step(self, last: bool) -> AbstractContextManager[Any]:
        if self.config.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return nullcontext()

    def _clear_gradients(self) -> None:
        self.optimizer.zero_grad(set_to_none=not self.config.cuda_graphs)

    def step(self, lr: float) -> Update:
        self.can_redo_step = False  # a step that fails from here on may have changed some weights
        update = super().step(lr)
        self.can_redo_step = not self.config.cuda_graphs
        return update

    def discard_gradients(self) -> None:
        # A failed backward pass leaves its tasks, and their tensors, queued until the next one.
        torch.zeros((), requires_grad=True).neg().backward()
        self._clear_gradients()
