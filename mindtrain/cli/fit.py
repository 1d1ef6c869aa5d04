"""mindtrain fit"""

from typing import Any

from mindtrain.api import fit
from mindtrain.cli.flags import Arguments
from mindtrain.cli.options import FromConfig

Options = FromConfig
SETTINGS = ("",)


def run(arguments: Arguments) -> dict[str, Any]:
    return fit(arguments.config())
