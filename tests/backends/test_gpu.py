"""For launch/gpu-check.sh. Without a card, those that can run do so on the CPU."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import choose_device
from mindtrain.backends.registry import make_backend
from mindtrain.backends.world import World
from mindtrain.objectives.language import LanguageModelling
from mindtrain.training.recovery import Stepper
from tests.backends import conformance
from tests.backends.test_conformance import plain_training
from tests.support import series

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
ON_CARD = {"device": "auto", "hidden_size": 128}


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("dense", {}),
        ("moe", {"precision": "bf16", "grad_checkpointing": "selective"}),
        ("untied", {"precision": "fp16"}),
        ("dense", {"compile": True, "cuda_graphs": True}),
    ],
    ids=str,
)
def test_the_device_follows_plain_training_on_the_cpu(model, settings):
    backend = make_backend(BackendConfig(**settings), World(choose_device("auto")))
    conformance.build(backend, conformance.MODELS[model])
    objective = LanguageModelling(conformance.MODELS[model])
    records = conformance.train(backend, objective, range(conformance.STEPS))
    losses, norms, _ = plain_training(model)
    tolerance = 2e-2 if "precision" in settings else 1e-4
    assert [r["loss"] for r in records] == pytest.approx(losses, abs=tolerance)
    assert [r["grad_norm"] for r in records] == pytest.approx(norms, rel=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_grouped_queries_never_take_the_quadratic_kernel(fit, precision, qk_norm):
    linear = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    with sdpa_kernel(linear):
        losses = series(fit(**ON_CARD, precision=precision, **{"model.qk_norm": qk_norm}), "loss")
    assert losses[-1] < losses[0]


@needs_cuda
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_cuda_itself_sees_no_wait_between_records(fit, monkeypatch, optimizer):
    take = Stepper.take

    def watched(stepper, step, *args):
        torch.cuda.set_sync_debug_mode("error" if step == 2 else "default")
        return take(stepper, step, *args)

    monkeypatch.setattr(Stepper, "take", watched)
    try:
        run = fit(**ON_CARD, amp=True, grad_accum=2, log_every=10, optimizer=optimizer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert series(run, "step")[:2] == [1, 4]
