"""mindtrain plan"""

from dataclasses import dataclass
from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig
from mindtrain.fields import setting
from mindtrain.training.assembly.inputs import Inputs

SETTINGS = ("",)


@dataclass(frozen=True)
class Options(FromConfig):
    world_size: int = setting(1, "number of devices", at_least=1)
    node_size: int | None = setting(None, "devices per node; default: up to 8", at_least=1)
    card: str | None = setting(None, "3060, 3090, 4090, A100 or H100; default: this machine")


def run(arguments: Arguments) -> dict[str, Any]:
    options: Options = arguments.options
    inputs = Inputs(arguments.config())
    from mindtrain.training.assembly.plans import preview

    record, text = preview(inputs, options.world_size, options.node_size, options.card)
    print(text)
    return record
