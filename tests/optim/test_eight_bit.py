import pytest
import torch

import mindtrain
from mindtrain.kernels.adamw import codebook
from mindtrain.kernels.choice import Kernels
from mindtrain.optim.base import update_unless
from mindtrain.optim.config import OptimConfig
from mindtrain.optim.piecewise import PiecewiseAdamW
from tests.support import SMALL, assert_identical_runs, make_optimizer, restore_state, series

RECIPE = {"hidden_size": 64, "vocab_size": 321, "train_steps": 8}


def test_it_follows_torchs_adamw_across_pieces_and_skips_when_told():
    torch.manual_seed(0)
    start = torch.randn(101, 203)  # whole pieces, a short one, and a remainder
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizer = make_optimizer(
        OptimConfig(name="adamw8bit"),
        [{"params": [ours], "weight_decay": 0.5}],
        Kernels(piece=8192),
    )
    reference = torch.optim.AdamW([theirs], lr=0.01, betas=(0.9, 0.95), weight_decay=0.5)
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(101, 203) + 0.5
        update_unless(torch.tensor(True), optimizer, 0.01)
        update_unless(torch.tensor(False), optimizer, 0.01)
        reference.step()
    assert 0 < (ours - theirs).norm() / (theirs - start).norm() < 0.03


@pytest.mark.parametrize("first_step", ["adamw8bit", "adamw"])
def test_a_small_gradient_beside_a_large_one_makes_no_jump(first_step):
    """Only the small gradient's square is too small for 8 bits. AdamW steps by at most its rate."""
    weight = torch.zeros(4096, requires_grad=True)
    weight.grad = torch.tensor([1.0, 1e-4]).repeat(2048)
    groups = [{"params": [weight], "weight_decay": 0.0}]
    optimizer = make_optimizer(OptimConfig(name="adamw8bit"), groups)
    if first_step == "adamw8bit":
        update_unless(torch.tensor(False), optimizer, 1.0)
    else:
        reference = torch.optim.AdamW([weight], betas=(0.9, 0.95))
        reference.step()
        restore_state(OptimConfig(name="adamw8bit"), optimizer, weight, reference.state[weight])
    before, weight.grad = weight.detach().clone(), torch.zeros(4096)
    update_unless(torch.tensor(False), optimizer, 1.0)
    assert 0 < (weight - before).abs().min() <= (weight - before).abs().max() <= 1


@pytest.mark.parametrize("backend", ["single", "fairscale"])
def test_its_state_survives_a_checkpoint_bit_for_bit(fit, backend):
    several_pieces = {"model.ffn_size": 1100, "num_layers": 1}
    settings = RECIPE | several_pieces | {"optimizer": "adamw8bit", "backend": backend}
    fit(**settings, stop_after=3)
    assert_identical_runs(fit(**settings, resume=True), fit("unbroken", **settings))


@pytest.mark.parametrize("is_signed", [True, False])
def test_its_codes_are_torchaos(is_signed):
    from torchao.optim.quant_utils import quantize_8bit_with_qmap

    book, sizes = codebook(is_signed, torch.device("cpu")), 10 ** -(8 * torch.rand(10**5) ** 3)
    values = torch.cat((book.levels, sizes * torch.empty(10**5).uniform_(-is_signed, 1)))
    assert book.nearest(values).equal(quantize_8bit_with_qmap(values, book.levels).int())


def test_a_run_can_change_optimizer_and_keep_its_moments(fit):
    fit(**RECIPE, stop_after=3)
    fit(**RECIPE, resume=True, optimizer="adamw8bit", backend="fairscale", stop_after=5)
    run = fit(**RECIPE, resume=True, optimizer="adamw")
    assert series(run, "loss") == pytest.approx(series(fit("plain", **RECIPE), "loss"), abs=5e-3)


def test_verify_allows_for_its_rounding_but_not_for_a_wrong_update(corpus, capsys, monkeypatch):
    settings = SMALL | RECIPE | {"data": str(corpus), "optimizer": "adamw8bit"}
    result = mindtrain.verify(settings)
    assert result["ok"]
    assert result["weights_difference"] > result["limits"]["weights"] / 10
    assert "rounds its moments" in capsys.readouterr().err
    step = PiecewiseAdamW.step

    def a_little_too_far(optimizer):
        for group in optimizer.param_groups:
            group["lr"] *= 1.01
        step(optimizer)

    monkeypatch.setattr(PiecewiseAdamW, "step", a_little_too_far)
    assert not mindtrain.verify(settings)["ok"]
