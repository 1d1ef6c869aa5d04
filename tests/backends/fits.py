"""Runs several command lines on each rank of one launch, some with a fault planted."""

import json
import os
import sys
from contextlib import ExitStack
from unittest.mock import patch

from mindtrain.backends.launcher import Launch
from mindtrain.backends.torch_backend import TorchBackend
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
            if words[0] == "BARE":  # a second machine with no compiler and no bf16
                features = {"bf16": os.environ["RANK"] == "0"}
                stack.enter_context(patch("torch.cpu.get_capabilities", features.copy))
                if not features["bf16"]:
                    stack.enter_context(patch.dict(os.environ, CXX="no-such-compiler"))
                del words[0]
            _dispatch(words, Launch.detect())
