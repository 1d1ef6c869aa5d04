"""A user's parts on two real ranks, against one device."""

import json

import pytest
import torch

from tests.api import parts
from tests.launching import torchrun
from tests.support import SMALL, assert_identical_runs, series, tensors

pytestmark = pytest.mark.timeout(900)
BACKENDS = {
    "fsdp": {"backend": "fsdp"},
    "zero3": {"zero_stage": 3},
    "ddp": {"backend": "ddp"},
    "zero2": {"zero_stage": 2},
    "fairscale": {"backend": "fairscale"},
}
CASES = {
    "llama": ({"grad_checkpointing": "block"}, {"model": "llama"}),
    "tied-sgd": ({"lr": 0.1}, {"model": "tied", "optimizer": "sgd", "own_batches": True}),
    "lora-nadam": ({"lora_rank": 2}, {"model": "tied", "optimizer": "nadam"}),
    "plain-bf16": ({"amp": True, "force_precision": True}, {"model": "steady"}),
    "bf16": ({"amp": True, "force_precision": True}, {"model": "tied"}),
}
QUICK = [("fsdp", "llama"), ("zero3", "llama")]
SLOW = [(backend, case) for backend in BACKENDS for case in CASES if (backend, case) not in QUICK]


def settings_of(case, corpus, folder):
    shape = {key: value for key, value in SMALL.items() if key != "hidden_size"}
    recipe = {"batch_size": 2, "global_batch": 8, "grad_clip": 0.3, "eval_every": 2}
    return shape | recipe | CASES[case][0] | {"data": str(corpus), "out_dir": str(folder)}


@pytest.fixture(scope="module")
def trained_on(corpus, tmp_path_factory):
    """One launch for each list of cases. Each is trained whole, and stopped and resumed."""
    folder, launched = tmp_path_factory.mktemp("own-parts"), []

    def runs(backend, case):
        pairs, jobs = QUICK if (backend, case) in QUICK else SLOW, []
        for name, kind in pairs if pairs not in launched else ():
            whole, halves = (
                settings_of(kind, corpus, folder / f"{name}-{kind}-{run}") | BACKENDS[name]
                for run in ("whole", "halves")
            )
            own = CASES[kind][1]
            jobs += [(whole, own), (halves, own | {"stop_at": 2}), (halves | {"resume": True}, own)]
        if jobs:
            launched.append(pairs)
            torchrun(2, "tests.api.parts", json.dumps(jobs)).finish(timeout=800)
        if not (single := folder / f"single-{case}").exists():
            parts.train(settings_of(case, corpus, single), **CASES[case][1])
        return single, folder / f"{backend}-{case}-whole", folder / f"{backend}-{case}-halves"

    return runs


@pytest.mark.parametrize(
    ("backend", "case"), [*QUICK, *(pytest.param(*pair, marks=pytest.mark.slow) for pair in SLOW)]
)
def test_it_trains_as_on_one_device_and_resumes_exactly(trained_on, backend, case):
    single, whole, halves = trained_on(backend, case)
    tolerance = 2e-2 if "bf16" in case else 1e-4
    for key in ("loss", "val_loss"):
        assert series(whole, key) == pytest.approx(series(single, key), abs=tolerance)
    assert series(whole, "grad_norm") == pytest.approx(series(single, "grad_norm"), rel=tolerance)
    assert min(series(single, "grad_norm")) > 0.3 or "lora" in case
    torch.testing.assert_close(tensors(whole), tensors(single), atol=tolerance, rtol=0)
    assert_identical_runs(halves, whole)
    assert series(halves, "tally") == series(whole, "tally")
