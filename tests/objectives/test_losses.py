"""Packed and chunked, against each sequence alone with all its logits."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mindtrain.kernels import loss
from mindtrain.kernels.choice import Kernels
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.objectives.base import Context
from mindtrain.objectives.config import ObjectiveConfig, objective_factory
from mindtrain.objectives.language_model import LanguageModel
from mindtrain.objectives.loss import Loss
from tests.support import packed_batch, random_gpt

SHAPE = {"vocab_size": 40, "hidden_size": 32, "num_layers": 2, "num_heads": 4}
ROWS = [[5, 9, 2, 7], [20, 3], []]
KERNELS = Kernels(
    "blocked", loss_head="chunked", norm="lean", chunk_logits=1, scoring_chunk_logits=1
)


def build(preset="tiny", seed=0, **changes):
    config = from_preset(preset, **SHAPE | changes)
    return random_gpt(config, seed, std=0.3, kernels=KERNELS)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(loss, "MIN_CHUNK_TOKENS", 8)


@pytest.fixture
def batch():
    return packed_batch(ROWS, 24, 40)


def alone(batch):
    for row, sizes in enumerate(ROWS):
        columns = (x[row, : sum(sizes)].split(sizes) for x in (batch.input_ids, batch.targets))
        yield from (
            ((ids[None], targets) for ids, targets in zip(*columns, strict=True)) if sizes else ()
        )


def started(config, model, batch, reference=None, teacher=None):
    objective = objective_factory(config)()
    inference = partial(nullcontext, LanguageModel(reference))
    extras = {"teacher": LanguageModel(teacher)}
    with torch.no_grad():
        objective.start(Context("cpu", None, inference, extras, lambda: [batch], 6, lambda x: x))
    return Loss(objective, gpt_spec(model.config))


def assert_same(actual, expected, model):
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = (torch.autograd.grad(x, list(model.parameters())) for x in (actual, expected))
    for ours, theirs in zip(*gradients, strict=True):
        assert (ours - theirs).norm() <= 2e-5 * theirs.norm() + 1e-6


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe", "minimind3", "gpt-406m"])
def test_packed_sequences_are_each_alone(preset, batch):
    model = build(preset)
    sums = started(ObjectiveConfig("sft"), model, batch).sums(model, batch)
    expected = 0
    for ids, targets in alone(batch):
        out = model(ids, head=lambda x: {"logits": F.linear(*x[:3])})
        expected += F.cross_entropy(out["logits"][0], targets, reduction="sum") + out.get(
            "balance_loss", 0
        )
    assert_same(sums["loss"] + sums.get("balance_loss", 0), expected, model)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_most_sequences_that_a_row_takes_see_nothing_of_each_other(dtype):
    model, batch = build().to(dtype), packed_batch([[2] * 256], 512, 40)
    objective = started(ObjectiveConfig("sft"), model, batch)
    batch.targets[0, :-2] = -100
    before = objective.sums(model, batch)["loss"]
    batch.input_ids[0, :-2] = batch.input_ids[0, :-2].roll(1)
    assert before > 0
    assert objective.sums(model, batch)["loss"] == before


def test_dpo_is_its_formula_and_starts_at_ln_2(batch):
    def scores(model):
        each = [-F.cross_entropy(model(ids)[0], t, reduction="sum") for ids, t in alone(batch)]
        return torch.stack(each)

    model, reference = build("gpt-406m"), build("gpt-406m", seed=1)
    objective = started(ObjectiveConfig("dpo", dpo_beta=0.3), model, batch, reference)
    sums, rewards = objective.sums(model, batch), 0.3 * (scores(model) - scores(reference).detach())
    margins = rewards[::2] - rewards[1::2]
    assert_same(sums["loss"], -F.logsigmoid(margins).sum(), model)
    plain = objective.sums(model, batch, objective.objective.reference_sums)
    expected = 0.3 * (scores(model) - scores(reference).detach())
    assert_same(plain["loss"], -F.logsigmoid(expected[::2] - expected[1::2]).sum(), model)
    metrics = objective.metrics(sums, objective.counts(batch))
    assert metrics["margin"] == pytest.approx(margins.mean().item(), abs=1e-4)
    assert metrics["accuracy"] == (margins > 0).sum().item() / 3
    assert objective.sums(reference, batch)["loss"].item() == pytest.approx(3 * math.log(2))


@pytest.mark.parametrize("method", ["sums", "reference_sums"])
@pytest.mark.parametrize("teachers_vocabulary", [40, 64])
def test_distillation_is_its_formula(batch, teachers_vocabulary, method):
    model, teacher = build(), build("gpt-406m", 1, hidden_size=48, vocab_size=teachers_vocabulary)
    config = ObjectiveConfig("distill", teacher="t", distill_temperature=1.5, teacher_weight=0.7)
    expected = 0
    for ids, targets in alone(batch):
        ours, theirs = (m(ids)[0, targets >= 0, :40] for m in (model, teacher))
        kl = F.kl_div(
            (ours / 1.5).log_softmax(-1), (theirs.detach() / 1.5).softmax(-1), reduction="sum"
        )
        expected += 0.7 * 1.5**2 * kl + 0.3 * F.cross_entropy(
            ours, targets[targets >= 0], reduction="sum"
        )
    whole = started(config, model, batch, teacher=teacher)
    assert_same(whole.sums(model, batch, getattr(whole.objective, method))["loss"], expected, model)
