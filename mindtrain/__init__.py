"""Train GPTs from scratch in as little memory and time as the hardware allows.

The names in `__all__` are the public interface. All else in the package may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from mindtrain.api import chat, fit, generate, load, plan, verify
from mindtrain.errors import MindtrainError
from mindtrain.objectives.base import Objective
from mindtrain.training.callbacks.base import Callback

if TYPE_CHECKING:
    from mindtrain.data.loading.batch import Batch
    from mindtrain.model.spec import ModelSpec
    from mindtrain.training.trainer import Trainer

__all__ = [
    "Batch",
    "Callback",
    "MindtrainError",
    "ModelSpec",
    "Objective",
    "Trainer",
    "chat",
    "fit",
    "generate",
    "load",
    "plan",
    "verify",
]
__version__ = "0.1.0"
# These need torch, which `--help` and `prepare` must not wait for.
_LAZY = {"Batch": "data.loading.batch", "ModelSpec": "model.spec", "Trainer": "training.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'mindtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mindtrain.{_LAZY[name]}"), name)
