"""The engine's thread."""

import sys
import time
from pathlib import Path

import pytest
import torch

import mindtrain
from mindtrain.generation.config import EngineConfig
from mindtrain.generation.engine import Engine
from mindtrain.server.worker import Worker


def threads():
    return set(Path("/proc/self/task").iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="It is a matter of GNU's OpenMP.")
def test_the_threads_that_loaded_weights_do_not_stay_beside_the_engines(trained, two_threads):
    def assert_ends_threads(action):
        torch.ones(2**20).exp()
        before, deadline = threads(), time.monotonic() + 10
        action()
        while before <= threads():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    worker = Worker(Engine(*mindtrain.load(trained), EngineConfig(context=32)), None)
    try:
        assert_ends_threads(worker.__enter__)
        assert_ends_threads(lambda: worker.swap_weights([], "next"))
    finally:
        worker.__exit__()
