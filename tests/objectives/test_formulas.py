"""Each loss and its gradient, against its paper's formula on each sequence alone."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from mindtrain.kernels import loss as loss_head
from mindtrain.kernels.choice import Kernels
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.objectives.config import ObjectiveConfig, objective_factory
from mindtrain.transforms.score_head import with_score_head
from tests.objectives.steps import episode, first_update, mean_loss, packed, preference_update

KERNELS = Kernels(
    "blocked", loss_head="chunked", norm="lean", chunk_logits=1, scoring_chunk_logits=1
)
KNOWN, TEMPERATURE, LONGEST = 37, 0.7, 9  # The model has 40 ids.
REWARDS = [1.0, 0.0, 0.25, 0.1, 0.1, 0.1, -2.0, 3.0, 0.5]


@pytest.fixture(autouse=True, params=[1, 16], ids=["plain head", "padded head"])
def small_chunks(monkeypatch, request):
    monkeypatch.setitem(globals(), "KERNELS", replace(KERNELS, head_multiple=request.param))
    monkeypatch.setattr(loss_head, "MIN_CHUNK_TOKENS", 8)


def build(seed=0, noise=0.0, preset="tiny", scored=False, **changes):
    """Models of one seed are near each other, as a policy is near its earlier selves."""
    spec = gpt_spec(from_preset(preset, vocab_size=40, hidden_size=32, num_layers=2, **changes))
    first, generator = spec.initial_weights(0, 0.2), torch.Generator().manual_seed(seed)

    def weight(name, shape):
        start = torch.linspace(-0.2, 0.2, 32) if name == "score" else first(name, shape)
        return start + noise * torch.randn(shape, generator=generator)

    return (with_score_head(spec) if scored else spec).load(weight, kernels=KERNELS)


def tokens(count, rng):
    return rng.choices(range(KNOWN), k=count)


@pytest.fixture
def episodes():
    rng = random.Random(0)
    prompts = [prompt for size in (6, 1, 4) for prompt in [tokens(size, rng)] * 3]
    sizes = (9, 1, 5, 3, 4, 2, 7, 9, 6)
    return [
        episode(prompt, tokens(size, rng), reward, skipped=(2, 3) if size > 6 else ())
        for prompt, size, reward in zip(prompts, sizes, REWARDS, strict=True)
    ]


def distribution(model, one):
    logits = model(torch.tensor([one.tokens]))[0, [place - 1 for place in one.sampled]]
    return (logits[:, :KNOWN] / TEMPERATURE).log_softmax(-1)


def logprobs(model, one):
    return distribution(model, one)[range(len(one.sampled)), [one.tokens[p] for p in one.sampled]]


def scores(model, ids):
    hidden = model(torch.tensor([ids]), head=lambda inputs: {"h": inputs.hidden})["h"]
    return hidden[0] @ model.score


def objective_of(name, **settings):
    if name in ("grpo", "ppo"):
        settings = {
            "group_size": 3,
            "temperature": TEMPERATURE,
            "max_new_tokens": LONGEST,
        } | settings
    return objective_factory(ObjectiveConfig(name, **settings))()


def assert_same(actual, expected, model):
    assert actual.item() == pytest.approx(expected.item(), abs=1e-5)
    parameters = list(model.parameters())
    ours, theirs = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x, parameters, materialize_grads=True)])
        for x in (actual, expected)
    )
    assert theirs.norm() > 0.01
    assert (ours - theirs).norm() <= 1e-5 * theirs.norm()


def grpo_formula(name, episodes, model, old, reference, beta, bonus=0.0):
    rewards = torch.tensor(REWARDS, dtype=torch.float64).view(3, 3)
    advantages = rewards - rewards.mean(1, keepdim=True)
    if name != "dr_grpo":
        advantages = advantages / (rewards.std(1, keepdim=True) + 1e-4)
    low, high = {"dapo": (0.2, 0.28), "gspo": (0.05, 0.1)}.get(name, (0.2, 0.2))
    losses, clipped = [], 0
    for one, advantage in zip(episodes, advantages.flatten().tolist(), strict=True):
        own = logprobs(model, one)
        change = own - logprobs(old, one).detach()
        ratio = (change.mean().expand_as(change) if name == "gspo" else change).exp()
        if name == "cispo":
            loss = -ratio.clamp(max=1.1).detach() * advantage * own
            clipped += (ratio > 1.1).sum() * (advantage > 1e-9)
        else:
            loss = -torch.min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
            clipped += (
                (ratio > 1 + high) if advantage > 1e-9 else (ratio < 1 - low) & (advantage < -1e-9)
            ).sum()
        gap, everything = logprobs(reference, one).detach() - own, distribution(model, one)
        loss = loss + beta * (gap.exp() - gap - 1) * change.exp()
        losses.append(loss + bonus * (everything.exp() * everything).sum(-1))
    if name in ("grpo", "gspo"):
        return torch.stack([loss.mean() for loss in losses]).mean(), clipped
    count = len(episodes) * LONGEST if name == "dr_grpo" else sum(map(len, losses))
    return torch.cat(losses).sum() / count, clipped


@pytest.mark.parametrize("beta", [0.0, 0.3])
@pytest.mark.parametrize("epochs", [1, 2], ids=["on policy", "off policy"])
@pytest.mark.parametrize("name", ["dapo", "grpo", "dr_grpo", "cispo", "gspo"])
def test_grpo(name, epochs, beta, episodes):
    model, reference = build(), build(1, 0.03)
    old = build(2, 0.03) if epochs > 1 else model
    ranges = {"cispo": {"clip_high": 1.1}, "gspo": {"clip": 0.05, "clip_high": 0.1}}.get(name, {})
    objective = objective_of(
        "grpo", policy_loss=name, kl_coef=beta, rollout_epochs=epochs, **ranges
    )
    batches = first_update(objective, episodes, old, reference, KNOWN)
    assert len(batches) == (3 if beta else 2)  # The flat group is computed only for its KL term.
    loss, metrics = mean_loss(objective, model, batches)
    expected, clipped = grpo_formula(name, episodes, model, old, reference, beta)
    assert_same(loss, expected, model)
    assert (clipped > 0) == (epochs > 1)
    if not beta:
        count = sum(batch.count_targets() for batch in batches)
        assert metrics["clip_share"] * count == pytest.approx(clipped.item())
    assert metrics["flat_share"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    ("form", "prompts", "method", "shape"),
    [
        ("shared", 2, "sums", {"preset": "gpt-406m", "num_heads": 4}),
        ("shared", 3, "sums", {"preset": "minimind3", "sliding_window": 3}),
        ("trimmed", 1, "sums", {"preset": "tiny-moe"}),
        ("fixed", 2, "sums", {}),
        ("trimmed", 1, "reference_sums", {}),
    ],
)
def test_every_form_of_the_rows_gives_the_same_loss(form, prompts, method, shape, episodes):
    model, old, reference = (build(seed, 0.03 * bool(seed), **shape) for seed in range(3))
    objective = objective_of("grpo", kl_coef=0.1, rollout_epochs=2, entropy_coef=0.2)
    batches = first_update(objective, episodes, old, reference, KNOWN, form, prompts)
    expected = grpo_formula("dapo", episodes, model, old, reference, 0.1, 0.2)[0]
    assert_same(mean_loss(objective, model, batches, method)[0], expected, model)


def test_a_prompt_is_computed_once_for_its_group_and_padding_never(episodes):
    model, seen = build(), []
    objective = objective_of("grpo", kl_coef=0.1)
    batches = first_update(objective, episodes, model, model, KNOWN, prompts=3)
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[:2]))
    mean_loss(objective, model, batches)
    assert seen == [(1, 6 + 1 + 4 + sum(len(e.tokens) - e.prompt_length - 1 for e in episodes))]


def test_samples_that_are_left_out_count_for_nothing(episodes):
    model, episodes[0].is_truncated = build(), True
    objective = objective_of("grpo", skip_flat_groups=True, mask_truncated=True)
    loss = mean_loss(objective, model, first_update(objective, episodes, model, model, KNOWN))[0]
    rewards = torch.tensor(REWARDS).view(3, 3)
    advantages = (
        (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
    ).flatten()
    own = {n: logprobs(model, episodes[n]) for n in (1, 2, 6, 7, 8)}
    terms = [-advantages[n] * (values - values.detach()).exp() for n, values in own.items()]
    assert_same(loss, torch.cat(terms).mean(), model)


@pytest.mark.parametrize("method", ["sums", "reference_sums"])
@pytest.mark.parametrize("normalized", [False, True])
def test_ppo(episodes, method, normalized):
    model, old, reference = build(scored=True), build(2, 0.03, scored=True), build(1, 0.03)
    settings = {"kl_coef": 0.1, "gamma": 0.9, "gae_lambda": 0.8, "value_coef": 0.7}
    objective = objective_of("ppo", **settings, value_clip=0.1, normalize_rewards=normalized)
    finals, columns = torch.tensor(REWARDS).view(3, 3), []
    if normalized:
        finals = finals - finals.mean(1, keepdim=True)
        finals = finals / finals.std(correction=0)
    for one, final in zip(episodes, finals.flatten(), strict=True):
        places, before = [p - 1 for p in one.sampled], logprobs(old, one).detach()
        values = scores(old, one.tokens)[places].detach()
        rewards = -0.1 * (before - logprobs(reference, one).detach())
        rewards[-1] += final
        errors = rewards + 0.9 * F.pad(values[1:], (0, 1)) - values
        weights = (0.9 * 0.8) ** torch.arange(len(errors))
        advantages = torch.stack(
            [errors[t:] @ weights[: len(errors) - t] for t in range(len(errors))]
        )
        ratio = (logprobs(model, one) - before).exp()
        columns.append(torch.stack((ratio, advantages, values, scores(model, one.tokens)[places])))
    ratio, advantages, before, now = torch.cat(columns, dim=1)
    advantages, before = advantages.detach(), before.detach()
    returns, whitened = advantages + before, (advantages - advantages.mean()) / advantages.std()
    policy = -torch.min(ratio * whitened, ratio.clamp(0.8, 1.2) * whitened).mean()
    near = before + (now - before).clamp(-0.1, 0.1)
    value = torch.max((now - returns) ** 2, (near - returns) ** 2).mean() / 2
    assert 0 < ((now - before).abs() > 0.1).float().mean() < 1
    form = "shared" if method == "sums" else "trimmed"
    batches = first_update(objective, episodes, old, reference, KNOWN, form)
    loss, metrics = mean_loss(objective, model, batches, method)
    assert_same(loss, policy + 0.7 * value, model)
    assert (metrics["value_loss"], metrics["clip_share"] > 0) == (pytest.approx(value.item()), True)


@pytest.fixture
def sides():
    """Three prompts, each with two replies."""
    rng = random.Random(1)
    prompts = [prompt for size in (5, 1, 3) for prompt in [tokens(size, rng)] * 2]
    return [(p, tokens(size, rng)) for p, size in zip(prompts, (4, 7, 1, 2, 6, 3), strict=True)]


def losses_of(model, prompt, reply):
    ids = torch.tensor([*prompt, *reply])
    return F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")


def likelihoods(model, sides, reduce=torch.sum):
    return torch.stack([-reduce(losses_of(model, p, r)[len(p) - 1 :]) for p, r in sides])


def in_two_batches(sides):
    first, second = packed([sides[:4], sides[4:]], 44).split(1)
    return [first, second]


@pytest.mark.parametrize("method", ["sums", "reference_sums"])
@pytest.mark.parametrize("name", ["orpo", "simpo", "reward"])
def test_losses_of_pairs(name, method, sides):
    model = build(scored=name == "reward")
    objective = objective_of(name, orpo_lambda=0.4, simpo_beta=1.5, simpo_gamma=0.3)
    means = likelihoods(model, sides, torch.mean)
    if name == "orpo":
        odds = (means.exp() / (1 - means.exp())).log()
        text = torch.cat([losses_of(model, *side) for side in sides[::2]]).mean()
        expected = text - 0.4 * F.logsigmoid(odds[::2] - odds[1::2]).mean()
    elif name == "simpo":
        expected = -F.logsigmoid(1.5 * (means[::2] - means[1::2]) - 0.3).mean()
    else:
        rewards = torch.stack([scores(model, [*p, *r][:-1])[-1] for p, r in sides])
        expected = -F.logsigmoid(rewards[::2] - rewards[1::2]).mean()
    batches = preference_update(objective, in_two_batches(sides), model, model)
    loss, metrics = mean_loss(objective, model, batches, method)
    assert metrics["loss"] == pytest.approx(expected.item(), abs=1e-5)
    assert_same(loss, expected, model)


@pytest.mark.parametrize("is_reversed", [False, True])
def test_kto(sides, is_reversed):
    model, reference = (build(), build(1, 0.05))[:: -1 if is_reversed else 1]
    objective = objective_of("kto", kto_beta=0.5, desirable_weight=1.5, undesirable_weight=0.7)
    log_ratios = likelihoods(model, sides) - likelihoods(reference, sides).detach()
    baseline = log_ratios[1::2].mean().detach().clamp(min=0)
    gains = 0.5 * (log_ratios[::2] - baseline) * torch.tensor([1, -1, 1])
    expected = (torch.tensor([1.5, 0.7, 1.5]) * (1 - gains.sigmoid())).mean()
    labels = [True, False, True]
    batches = preference_update(objective, in_two_batches(sides), model, reference, labels)
    loss, metrics = mean_loss(objective, model, batches)
    assert metrics["kl"] == pytest.approx(baseline.item(), abs=1e-5)
    assert_same(loss, expected, model)
