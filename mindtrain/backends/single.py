"""One device, with no process group."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch

from mindtrain.backends.contract import Blueprint
from mindtrain.backends.footprint import Footprint
from mindtrain.backends.native import TorchBackend
from mindtrain.errors import ConfigError


class SingleBackend(TorchBackend):
    def check(self) -> None:
        if self.world.size > 1:
            raise ConfigError(
                f"--backend single uses one device, but the launcher started {self.world.size} "
                "ranks. Use --backend ddp, or start without a launcher."
            )
        self._refuse_sharding_switches()

    def native_options(self, blueprint: Blueprint) -> dict[str, Any]:
        options = super().native_options(blueprint)
        if not self.config.cuda_graphs:
            return options
        if blueprint.model.use_moe or self.config.grad_checkpointing == "segments":
            raise ConfigError(
                "CUDA graphs cannot replay experts or recomputed segments. Leave out --cuda-graphs."
            )
        return options | {"graphs": 'torch.compile(mode="reduce-overhead") on each block'}

    def footprint(self, blueprint: Blueprint) -> Footprint:
        whole = super().footprint(blueprint)
        if not self.config.cuda_graphs:
            return whole
        # The graphs' own pool holds each gradient a second time.
        return replace(whole, persistent_gradients=whole.gradients, buffers=whole.gradients)

    def _wrap(self) -> Any:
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

    def abandon_step(self) -> bool:
        # A failed backward pass leaves its tasks, and their tensors, queued until the next one.
        torch.zeros((), requires_grad=True).neg().backward()
        self._clear_gradients()
        return not self.config.cuda_graphs
