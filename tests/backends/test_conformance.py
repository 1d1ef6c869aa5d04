"""Two ranks, accumulation and active clipping, against plain torch in one process."""

import functools
import itertools
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mindtrain.backends.base import evaluating
from mindtrain.backends.world import World
from mindtrain.optim.base import optimizer_spec
from tests.backends import conformance
from tests.backends.conformance import (
    BACKENDS,
    MESHES,
    MODELS,
    OPTIM,
    STEPS,
    SUITES,
    Case,
    global_batch,
)
from tests.launching import torchrun
from tests.support import make_optimizer, random_gpt

pytestmark = pytest.mark.timeout(1500)
SOAK = [pytest.mark.soak, pytest.mark.timeout(4 * 3600)]  # one launch runs hundreds of them
QUICK = [
    Case("dense"),
    Case("moe", mode="block"),
    Case("untied", "bf16", "block"),
    Case("moe", "fp16"),
    Case("moe", optimizer="muon"),
]
# In CI a backend takes every so many cases of a suite, and each case still meets a backend.
EVERY = {"eager": 4, "optimizers": 2, "modes": 3, "objectives": 3, "compiled": 5}
OFFLOADED_EVERY = 4  # Offload changes only where state lives.
MESH_MARKS = {
    ("context", Case("moe", objective="sft")): [],
    ("tensor", Case("untied")): [],
    ("expert", Case("moe", mode="block")): [],
} | dict.fromkeys(
    [
        ("context", Case("dense", mode="ffn", objective="distill")),
        ("tensor", Case("lora", "bf16", "block", objective="dpo")),
        ("tensor", Case("moe", optimizer="muon")),
        ("context4", Case("dense")),
        ("data+tensor", Case("lora", objective="sft")),
        ("all", Case("moe", mode="segments")),
        ("replicas+expert", Case("moe")),
    ],
    (pytest.mark.slow,),
)


@functools.cache
def plain_training(name, optimizer_name="adamw", kind="pretrain"):
    spec = MODELS[name]
    model = spec.load(conformance.weights(spec))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.3},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=OPTIM.lr, betas=(0.9, 0.95))
    if optimizer_name == "muon":  # which test_muon.py holds against torch's
        optim = replace(OPTIM, name="muon")
        optimizer = make_optimizer(optim, optimizer_spec(optim).groups(spec, model))
    losses, norms = [], []
    case = Case(name, objective=kind)
    objective = conformance.started_objective(
        case, lambda: evaluating(model), World(torch.device("cpu"))
    )
    for batch in (global_batch(step, kind) for step in range(STEPS)):
        if kind == "pretrain":
            out = model(
                batch.input_ids, lengths=batch.lengths, head=lambda x: {"logits": F.linear(*x[:3])}
            )
            loss = F.cross_entropy(out["logits"].transpose(1, 2), batch.targets)
            balance = out.get("balance_loss", 0) / (batch.lengths > 0).sum()
        else:  # which test_losses.py holds against their formulas
            out, counts = objective.sums(model, batch), objective.counts(batch)
            loss, balance = (
                out["loss"] / counts["loss"],
                out.get("balance_loss", 0) / (batch.sequences >= 0).sum(),
            )
        (loss + model.config.balance_weight * balance).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), OPTIM.grad_clip).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) > OPTIM.grad_clip
    state = {f"model/{name}": p.detach() for name, p in model.named_parameters()}
    for name, parameter in model.named_parameters():
        state |= {f"optimizer/{name}.{k}": v for k, v in optimizer.state[parameter].items()}
    return losses, norms, state


def family_of(backend):
    """Starts with the number of ranks."""
    if backend in MESHES:
        return MESHES[backend][0], "fsdp", False, False
    return 2, BACKENDS[backend]["name"], "offload" in backend, backend == "zero3"


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """The selected cases of a family of backends share one launch, to save its start-up."""
    folder = tmp_path_factory.mktemp("conformance")
    test = test_backend_follows_plain_training
    selected = [item.callspec.params for item in request.session.items if item.function is test]

    @functools.cache
    def launch(family):
        names = [
            (p["backend"], str(p["case"])) for p in selected if family_of(p["backend"]) == family
        ]
        job = torchrun(family[0], "tests.backends.conformance", json.dumps([str(folder), names]))
        try:
            job.finish(timeout=max(1400, 30 * len(names)))
        except AssertionError as error:
            return str(error)

    def result(backend, case):
        failure = launch(family_of(backend))
        assert not failure, failure
        return torch.load(folder / f"{backend}-{case}.pt", weights_only=True)

    return result


def marks_of(backend, suite, number):
    """CI has no time for every pair. Those that it leaves out are for benchmarks/soak.sh."""
    is_plain, turn = "offload" not in backend, number + list(BACKENDS).index(backend)
    if is_plain and backend not in ("zero1", "zero2") and SUITES[suite][number] in QUICK:
        return []
    has_turn = turn % (EVERY[suite] if is_plain else OFFLOADED_EVERY) == 0
    return [pytest.mark.slow] if has_turn else SOAK


def cases():
    for suite, suite_cases in SUITES.items():
        # Offload changes where state lives, which these suites cover.
        with_offload = suite in ("eager", "optimizers")
        for backend in (name for name in BACKENDS if with_offload or "offload" not in name):
            for number, case in enumerate(suite_cases):
                marks = marks_of(backend, suite, number)
                yield pytest.param(backend, case, id=f"{backend}-{case}", marks=marks)
    for mesh, (_, settings) in MESHES.items():
        for case in itertools.chain(*SUITES.values()):
            has_experts = case.model == "moe" or "expert_parallel" not in settings
            fits_fp8 = case.precision != "fp8" or "tensor_parallel" not in settings
            if has_experts and fits_fp8:
                marks = MESH_MARKS.get((mesh, case), SOAK)
                yield pytest.param(mesh, case, id=f"mesh:{mesh}-{case}", marks=marks)


@pytest.mark.parametrize(("backend", "case"), list(cases()))
def test_backend_follows_plain_training(results, backend, case):
    result = results(backend, case)
    losses, norms, state = plain_training(case.model, case.optimizer, case.objective)
    tolerance = {"fp32": 1e-4, "fp8": 5e-2}.get(case.precision, 2e-2)
    if is_8_bit := case.optimizer == "adamw8bit":  # against fp32 AdamW
        tolerance = 2e-3
    assert [r["loss"] for r in result["records"]] == pytest.approx(losses, abs=tolerance)
    assert [r["grad_norm"] for r in result["records"]] == pytest.approx(norms, rel=tolerance)
    if case.objective != "distill":  # whose held-out loss is the plain one
        assert result["inference"] == pytest.approx(losses[STEPS // 2], abs=tolerance)
    assert result["resume_identical"]
    assert result["saved_once"]
    assert result["saves_views"] or is_8_bit  # whose moments go in fp32
    assert result["largest_saved"] < 0.6
    assert result["largest_read"] < 0.6 or backend == "ddp"
    assert case.precision == "fp16" or result["nan_skipped"]
    assert result["graph_breaks"] == []
    assert {value.dtype for value in result["state"].values()} == {torch.float32}
    if is_8_bit:
        for key, expected in state.items():
            assert (result["state"][key] - expected).norm() <= 0.05 * expected.norm(), key
        assert any(key.endswith("_scale") for key in result["state"])
    elif case.precision == "fp32":
        torch.testing.assert_close(result["state"], state, atol=1e-4, rtol=0)
        for key, expected in state.items():  # second moments are far below any absolute limit
            assert (result["state"][key] - expected).norm() <= 1e-3 * expected.norm(), key
    else:  # master weights that went through 16 bits would survive the trip
        master = result["state"]["model/embedding"]
        assert not master.equal(master.bfloat16().float())


def test_the_second_rank_really_starves_an_expert():
    model, batch = random_gpt(conformance.GPTS["moe"]), global_batch(1)
    load = model(batch.input_ids[4:], head=lambda *_: {})["expert_load"]
    assert (load == 0).any(dim=1).all()
    assert (global_batch(3).targets[6:] == -100).all()
