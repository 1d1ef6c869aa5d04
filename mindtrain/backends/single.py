"""One device, with no process group."""

import torch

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

    def abandon_step(self) -> bool:
        # A failed backward pass leaves its tasks, and their tensors, queued until the next one.
        torch.zeros((), requires_grad=True).neg().backward()
        self.optimizer.zero_grad()
        return True
