"""mindtrain fit"""

from typing import Any

from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig

Options = FromConfig
SETTINGS = ("",)


def run(arguments: Arguments) -> dict[str, Any]:
    config = arguments.config()
    from mindtrain.training.fit import fit

    return fit(config)
