"""Two ranks, accumulation and active clipping, against plain torch in one process."""

import functools
import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mindtrain.backends.base import evaluating
from mindtrain.backends.world import World
from mindtrain.optim.base import optimizer_spec
from tests.backends import conformance
from tests.backends.conformance import BACKENDS, MODELS, OPTIM, STEPS, SUITES, global_batch
from tests.launching import torchrun
from tests.support import make_optimizer, random_gpt

pytestmark = pytest.mark.timeout(1500)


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
    case = conformance.Case(name, objective=kind)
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


def is_slow(backend):
    return "offload" in backend or backend in ("zero1", "zero2")


def family_of(backend):
    return BACKENDS[backend]["name"], "offload" in backend, is_slow(backend)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """One launch for each family of backends."""
    folder = tmp_path_factory.mktemp("conformance")

    @functools.cache
    def launch(suite, family):
        names = [name for name in BACKENDS if family_of(name) == family]
        job = torchrun(2, "tests.backends.conformance", json.dumps([str(folder), suite, names]))
        try:
            job.finish(timeout=1400)
        except AssertionError as error:
            return str(error)

    def result(suite, backend, case):
        failure = launch(suite, family_of(backend))
        assert not failure, failure
        return torch.load(folder / f"{backend}-{case}.pt", weights_only=True)

    return result


def cases():
    for suite, suite_cases in SUITES.items():
        for backend in BACKENDS:
            marks = [pytest.mark.slow] if suite != "eager" or is_slow(backend) else []
            # Offload changes where state lives, which the first suite covers.
            for case in suite_cases if suite == "eager" or "offload" not in backend else ():
                yield pytest.param(suite, backend, case, id=f"{backend}-{case}", marks=marks)


@pytest.mark.parametrize(("suite", "backend", "case"), list(cases()))
def test_backend_follows_plain_training(results, suite, backend, case):
    result = results(suite, backend, case)
    if case.optimizer == "muon" and backend.startswith(("zero", "fsdp")):
        assert "whole matrices" in result["refused"]
        return
    losses, norms, state = plain_training(case.model, case.optimizer, case.objective)
    tolerance = {"fp32": 1e-4, "fp8": 5e-2}.get(case.precision, 2e-2)
    assert [r["loss"] for r in result["records"]] == pytest.approx(losses, abs=tolerance)
    assert [r["grad_norm"] for r in result["records"]] == pytest.approx(norms, rel=tolerance)
    if case.objective != "distill":  # whose held-out loss is the plain one
        assert result["inference"] == pytest.approx(losses[STEPS // 2], abs=tolerance)
    assert result["resume_identical"]
    assert case.precision == "fp16" or result["nan_skipped"]
    assert result["graph_breaks"] == []
    assert {value.dtype for value in result["state"].values()} == {torch.float32}
    if case.precision == "fp32":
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
