"""From a config to its backend."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.contract import Backend
from mindtrain.backends.devices import adapt_to_device, choose_device
from mindtrain.backends.world import World
from mindtrain.errors import ConfigError

_BACKENDS = {"single": "mindtrain.backends.single:SingleBackend"}


@contextmanager
def open_backend(config: BackendConfig) -> Iterator[Backend]:
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise ConfigError("mindtrain trains on one device. Start it without a launcher.")
    world = World(choose_device(config.device))
    name = "single" if config.name == "auto" else config.name
    yield pkgutil.resolve_name(_BACKENDS[name])(adapt_to_device(config, world.device), world)
