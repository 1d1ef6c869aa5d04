"""For launch/gpu-check.sh. Without a card, those that can run do so on the CPU."""

from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.devices import adapt_to_device, choose_device
from mindtrain.backends.registry import make_backend
from mindtrain.backends.world import World
from mindtrain.training.recovery import Stepper
from tests.backends import conformance
from tests.backends.conformance import Case
from tests.backends.test_conformance import plain_training
from tests.support import series

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA card")
LINEAR = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
ON_CARD = {"device": "auto", "hidden_size": 128}


@pytest.mark.parametrize(
    "case",
    [
        Case("dense"),
        Case("moe", "bf16", "selective"),
        Case("moe", optimizer="muon"),
        Case("dense", "bf16", objective="sft"),
        Case("untied", "fp16", objective="sft"),
        Case("lora", objective="dpo"),
        Case("dense", compile=True),
    ],
    ids=str,
)
def test_the_device_follows_plain_training_on_the_cpu(case):
    device = choose_device("auto")
    config = BackendConfig(
        precision=case.precision, grad_checkpointing=case.mode, compile=case.compile
    )
    config = adapt_to_device(config, device)
    backend = make_backend(replace(config, cuda_graphs=config.compile), World(device))
    conformance.build(backend, conformance.MODELS[case.model], optimizer=case.optimizer)
    with sdpa_kernel(LINEAR):
        objective = conformance.started_objective(case, backend.inference, backend.world)
        records = conformance.train(backend, objective, range(conformance.STEPS), case.objective)
    losses, norms, _ = plain_training(case.model, case.optimizer, case.objective)
    tolerance = 1e-4 if config.precision == "fp32" else 2e-2
    assert [r["loss"] for r in records] == pytest.approx(losses, abs=tolerance)
    assert [r["grad_norm"] for r in records] == pytest.approx(norms, rel=tolerance)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("qk_norm", [False, True])
def test_grouped_queries_never_take_the_quadratic_kernel(fit, precision, qk_norm):
    with sdpa_kernel(LINEAR):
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
