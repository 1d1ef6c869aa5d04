"""Takes the flags of `fit`, and fails if it would stop at a card that torch cannot use.

The launch scripts run it first, as torchrun would start a rank for each core only to say so.
"""

import sys

from mindtrain.backends import nvidia
from mindtrain.cli.training import Fit
from mindtrain.errors import MindtrainError


def main(words: list[str]) -> int:
    if not nvidia.inspect_machine().cards or nvidia.count_cards():
        return 0
    from mindtrain.backends.devices import choose_device

    try:
        fit, settings = Fit.parse(words)
        choose_device(fit.resolve(settings).backend.device)
    except MindtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
