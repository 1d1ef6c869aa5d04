import itertools
import weakref

import pytest
import torch

from mindtrain import MindtrainError
from mindtrain.model.gpt import Block
from tests.support import series

RECIPE = {"model": "tiny-moe", "batch_size": 6, "grad_accum": 2}


def run_out(*_):
    torch.empty(2**60, dtype=torch.uint8)


def inject(monkeypatch, phase, largest, after=7):
    """From a later micro-step of step 2 on, so that some gradients exist already."""
    forward, calls, doomed = Block.forward, itertools.count(1), []

    def failing(self, x, *rest):
        assert not any(ref() is not None and len(x) < rows for ref, rows in doomed), "not freed"
        x, routing = forward(self, x, *rest)
        if self.training and next(calls) >= after and len(x) > largest:
            doomed.append((weakref.ref(x), len(x)))
            run_out() if phase == "forward" else x.register_hook(run_out)
        return x, routing

    monkeypatch.setattr(Block, "forward", failing)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_the_step_is_redone_smaller_with_the_same_result(fit, monkeypatch, capsys, phase):
    free = fit("free", **RECIPE)
    inject(monkeypatch, phase, largest=2)
    run = fit(**RECIPE)
    said = capsys.readouterr().err
    assert said.count("Out of memory in step 2") == 2
    assert "with 2 row(s) at a time" in said
    for key in ("loss", "grad_norm", "tokens", "val_loss"):
        assert series(run, key) == pytest.approx(series(free, key), rel=1e-5)


@pytest.mark.parametrize(("backend", "largest"), [("single", 0), ("ddp", 2)])
def test_what_cannot_be_redone_ends_with_the_plan_and_flags(fit, monkeypatch, backend, largest):
    inject(monkeypatch, "forward", largest)
    with pytest.raises(
        MindtrainError, match=r"(?s)Out of memory.*activations.*--grad-checkpointing"
    ):
        fit(**RECIPE, backend=backend)
