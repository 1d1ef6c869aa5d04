"""Runs several command lines on each rank of one launch, some with a fault planted."""

import json
import sys
from contextlib import ExitStack
from unittest.mock import patch

from mindtrain.backends.launcher import Launch
from mindtrain.backends.native import TorchBackend
from mindtrain.cli.main import _dispatch

accumulate = TorchBackend.accumulate


def doubled(self, loss_fn, last):
    accumulate(self, lambda model: 2 * loss_fn(model), last)


if __name__ == "__main__":
    for words in json.loads(sys.argv[1]):
        with ExitStack() as stack:
            if words[0] == "DOUBLE":
                stack.enter_context(patch.object(TorchBackend, "accumulate", doubled))
                del words[0]
            _dispatch(words, Launch.detect())
