"""Two ranks with each lean switch, against one device with the same recipe."""

import functools
import itertools
import json

import pytest
import torch

from tests.backends.lean_ranks import RECIPES, WAYS, run_case
from tests.launching import torchrun

IN_CI = [
    *((way, "bf16") for way in ("ddp", "fsdp", "fairscale", "zero2", "tensor")),
    *((way, "bf16-8bit") for way in ("fsdp", "ddp-offload")),
    *((way, "bf16-muon") for way in ("zero3", "ddp-in-backward")),
    *((way, "bf16-one-row") for way in ("ddp", "fairscale")),
    *((way, "nf4") for way in ("fsdp", "fairscale")),
    *((way, "fp32") for way in ("ddp-in-backward", "context-parked", "zero3-parked")),
]
CASES = [
    pytest.param(
        way, recipe, marks=pytest.mark.slow if (way, recipe) in IN_CI else pytest.mark.soak
    )
    for way, recipe in itertools.product(WAYS, RECIPES)
    if recipe != "nf4" or not way.startswith(("zero", "tensor"))
]
on_one_device = functools.cache(functools.partial(run_case, {"name": "single"}))


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder, test = tmp_path_factory.mktemp("lean"), test_it_trains_as_on_one_device
    chosen = [item.callspec.params for item in request.session.items if item.function is test]
    cases = [(case["way"], case["recipe"]) for case in chosen]
    job = torchrun(2, "tests.backends.lean_ranks", json.dumps([str(folder), cases]))
    job.finish(timeout=120 + 15 * len(cases))
    return folder


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("way", "recipe"), CASES)
def test_it_trains_as_on_one_device(results, way, recipe):
    ours, alone = (
        torch.load(results / f"{way}-{recipe}.pt", weights_only=True),
        on_one_device(recipe),
    )
    # Gradients in bf16 are rounded at other points, and a few weights then round the other way.
    tolerance, apart = (5e-3, 0.1) if "bf16" in recipe else (1e-4, 1e-3)
    for key in ("loss", "grad_norm"):
        found, expected = ([record[key] for record in run["records"]] for run in (ours, alone))
        assert found == pytest.approx(expected, rel=tolerance)
    weights = [key for key in alone["final"] if key.startswith("model/")]
    end, expected, start = (
        torch.cat([state[key].float().flatten() for key in weights])
        for state in (ours["final"], alone["final"], alone["first"])
    )
    assert (end - expected).norm() < apart * (expected - start).norm()
    assert "bf16" not in recipe or end.equal(end.bfloat16().float())
    assert ours["resumes"]
