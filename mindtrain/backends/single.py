"""One device, with no process group."""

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
