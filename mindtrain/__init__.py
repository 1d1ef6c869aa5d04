"""Train GPTs from scratch in as little memory and time as the hardware allows."""

from mindtrain.api import fit, load
from mindtrain.errors import MindtrainError

__all__ = ["MindtrainError", "fit", "load"]
__version__ = "0.1.0"
