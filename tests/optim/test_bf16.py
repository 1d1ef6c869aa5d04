"""Weights, gradients and moments in bf16."""

import pytest
import torch
import torch.nn.functional as F

import mindtrain
from mindtrain.backends.accumulation import RoundedSums
from mindtrain.config.resolve import load_config
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.embedding import lookup
from mindtrain.kernels.loss import HeadInputs, cross_entropy_sum
from mindtrain.kernels.rounding import Noise, rounded
from mindtrain.kernels.sums import add_rounded
from mindtrain.optim.base import seed_rounding, update_unless
from mindtrain.optim.config import OptimConfig
from tests.support import SMALL, assert_identical_runs, make_optimizer, series, tensors

BF16 = {"param_dtype": "bf16", "precision": "fp32", "hidden_size": 64, "grad_accum": 2}


@pytest.mark.parametrize("value", [1 + 2**-10, -3.3, 1e-30])
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(value):
    exact = torch.full((2**16,), value)
    result = rounded(exact, Noise(7).draw(exact))
    low, high = result.unique().tolist()
    assert result.equal(result.bfloat16().float())
    assert low < value < high <= low + abs(value) * 2**-7
    assert result.double().mean().item() == pytest.approx(value, abs=(high - low) / 100)


def test_the_noise_is_uniform_and_unrelated_between_places_and_keys():
    first, second = (Noise(key).draw(torch.empty(2**16)) / 2**16 for key in (1, 2**20 + 3))
    assert first.histc(16, 0, 1).sub(2**12).abs().max() < 250
    others = torch.stack((first, second, first.roll(1), first.roll(256)))
    assert others.corrcoef()[0, 1:].abs().max() < 0.02


def test_a_sum_keeps_every_kind_of_nan():
    total = torch.ones(2, dtype=torch.bfloat16)
    add_rounded(total, torch.tensor([0x7FFFFFFF, -1]).int().view(torch.float32), 1, Kernels())
    assert total.isnan().all()


def test_a_thousand_small_micro_batches_do_not_vanish():
    ours, plain = (torch.ones(512, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    sums = RoundedSums(Kernels(), rank=0)
    sums.take_over({"weight": ours})
    for _ in range(1000):
        (ours.sum() + plain.sum()).backward()
    assert plain.grad.max() == 256
    assert ours.grad.float().mean().item() == pytest.approx(1000, rel=0.01)


def test_a_frequent_tokens_gradients_do_not_vanish():
    table = torch.ones(4, 512, dtype=torch.bfloat16, requires_grad=True)
    kernels = Kernels(sums_lookups=True, stream_dtype=torch.float32)
    RoundedSums(kernels, rank=0).take_over({"table": table})
    for count in (1000, 3000):
        lookup(torch.full((1, count), 2), table, kernels).sum().backward()
    assert table.grad.float().mean(dim=1).tolist() == pytest.approx([0, 0, 4000, 0], rel=0.005)


@pytest.mark.parametrize("is_taken_over", [True, False])
@pytest.mark.parametrize(("tokens", "width"), [(8, 64), (300, 640), (300, 64)])
def test_the_heads_gradient_adds_up_as_in_plain_torch(tokens, width, is_taken_over):
    head = (torch.randn(150, width) / width**0.5).bfloat16().requires_grad_()
    plain = head.detach().float().requires_grad_()
    kernels = Kernels(loss_head="tiled", stream_dtype=torch.float32, tile=1, chunk_logits=1)
    RoundedSums(kernels, rank=0).take_over({"head": head} if is_taken_over else {})
    arrived = []
    head.register_hook(arrived.append)
    for scale in (0.5, 3.0):
        hidden, targets = torch.randn(tokens, width), torch.randint(150, (tokens,))
        (scale * cross_entropy_sum(HeadInputs(hidden, head, None, kernels), targets)).backward()
        (scale * F.cross_entropy(hidden @ plain.T, targets, reduction="sum")).backward()
    assert (head.grad - plain.grad).norm() < 2**-7 * plain.grad.norm()
    # Short rows make no gradient beside `.grad`.
    assert [grad is None for grad in arrived] == [is_taken_over and tokens < width] * 2


def test_an_objectives_own_backward_pass_leaves_the_sums_alone():
    head, hidden = torch.randn(150, 64).bfloat16().requires_grad_(), torch.randn(8, 64)
    kernels = Kernels(loss_head="tiled", stream_dtype=torch.float32)
    sums, targets = RoundedSums(kernels, rank=0), torch.randint(150, (8,))
    sums.take_over({"head": head})
    inputs = HeadInputs(hidden.requires_grad_(), head, None, kernels)
    cross_entropy_sum(inputs, targets).backward()
    before = head.grad.clone()
    with sums.paused():
        torch.autograd.grad(cross_entropy_sum(inputs, targets), hidden)
        assert torch.autograd.grad(cross_entropy_sum(inputs, targets), head)[0].equal(before)
    assert head.grad.equal(before)


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "muon"])
def test_updates_far_below_the_spacing_add_up_as_in_fp32(name):
    start, gradient, moved = torch.ones(64, 128), torch.randn(64, 128), []
    for dtype, param_dtype in ((torch.float32, "fp32"), (torch.bfloat16, "bf16")):
        weight, other = (start.to(dtype, copy=True).requires_grad_() for _ in range(2))
        groups = [{"params": [p], "weight_decay": 0.0} for p in (other, weight)]
        for group in groups if param_dtype == "bf16" else ():
            group["names"] = dict.fromkeys(group["params"], "weight")
        groups[1] |= {"matrices": {weight: [64]}} if name == "muon" else {}
        optimizer = make_optimizer(OptimConfig(name=name, param_dtype=param_dtype), groups)
        for step in range(100):
            weight.grad, other.grad = (gradient.to(dtype, copy=True) for _ in range(2))
            seed_rounding(optimizer, step)
            update_unless(torch.tensor(False), optimizer, 3e-4)
        moved.append(weight.detach().float() - start)
    assert (moved[0] * moved[1]).sum() / moved[0].square().sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit", "muon"])
def test_a_run_stays_near_fp32_and_resumes_bit_for_bit(fit, optimizer):
    settings = BF16 | {"optimizer": optimizer}
    fit(**settings, stop_after=2)
    run, exact = fit(**settings, resume=True), fit("fp32", **settings | {"param_dtype": "fp32"})
    assert_identical_runs(run, fit("unbroken", **settings))
    assert series(run, "loss") == pytest.approx(series(exact, "loss"), abs=5e-3)
    saved, count = tensors(run), sum(p.numel() for p in mindtrain.load(run)[0].parameters())
    assert {v.dtype for k, v in saved.items() if k.startswith("model/")} == {torch.bfloat16}
    assert sum(v.nbytes for v in saved.values()) < (4.2 if "8" in optimizer else 6.1) * count


def test_a_run_can_change_its_dtype_and_keep_its_moments(fit, capsys):
    settings = BF16 | {"optimizer": "adamw8bit", "train_steps": 6}
    fit(**settings, stop_after=2)
    fit(
        resume=True,
        train_steps=6,
        hidden_size=64,
        param_dtype="fp32",
        optimizer="adamw",
        stop_after=4,
    )
    assert "param_dtype was bf16, now fp32" in capsys.readouterr().err
    run, unbroken = fit(**settings, resume=True), fit("unbroken", **settings)
    assert series(run, "loss") == pytest.approx(series(unbroken, "loss"), abs=5e-3)


def test_verify_holds_it_against_plain_training_with_the_same_noise(corpus):
    result = mindtrain.verify(SMALL | BF16 | {"data": str(corpus), "optimizer": "adamw8bit"})
    assert result["ok"] and result["loss_difference"] < 2e-3


def test_it_computes_in_bf16_where_that_is_fast_unless_told_otherwise():
    line = {"model": "tiny", "num_layers": 1, "param_dtype": "bf16"}
    assert mindtrain.plan(line, card="3090")["precision"] == "bf16"
    assert load_config(line | {"precision": "fp32"}).backend.precision == "fp32"
