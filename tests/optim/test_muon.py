import pytest
import torch

from mindtrain import MindtrainError
from mindtrain.kernels import newton_schulz
from mindtrain.kernels.choice import REFERENCES, Kernels
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.presets import from_preset
from mindtrain.optim.base import optimizer_spec, update_unless
from mindtrain.optim.config import OptimConfig
from tests.support import assert_identical_runs, make_optimizer, random_gpt, series

MODEL = from_preset("tiny-moe", hidden_size=16, vocab_size=20, ffn_size=8, shared_experts=2)
OPTIM = OptimConfig(name="muon", lr=0.01, muon_lr_scale=2)


def separately(name, tensor):
    if "qkv" in name:
        return [tensor[:16], tensor[16:24], tensor[24:]]
    if name.endswith(("up", "down")):
        return [m for expert in tensor for m in (expert.chunk(2) if "up" in name else [expert])]
    if "shared.up" in name:
        return list(tensor.chunk(4))
    return [tensor] if name.endswith(("out.weight", "down.weight")) else []


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 1e-5), (torch.float32, 0.05)])
def test_it_is_torchs_muon_on_each_matrix_and_adamw_on_the_rest(dtype, tolerance):
    model, start = random_gpt(MODEL), gpt_spec(MODEL).initial_weights(0, 0.02)
    ours, theirs = (dict(each.named_parameters()) for each in (model, random_gpt(MODEL)))
    groups = optimizer_spec(OPTIM).groups(gpt_spec(MODEL), model)
    optimizer = make_optimizer(OPTIM, groups, dtype=dtype)
    parts = {name: separately(name, p.detach()) for name, p in theirs.items()}
    matrices = [matrix for some in parts.values() for matrix in some]
    rest = [
        {"params": [p], "weight_decay": 0.1 * (p.dim() > 1)}
        for name, p in theirs.items()
        if not parts[name]
    ]
    plain = [
        torch.optim.Muon(matrices, lr=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr=0.01, betas=(0.9, 0.95)),
    ]
    torch.manual_seed(0)
    for broken in (False, True, False, False):
        for name, parameter in ours.items():
            theirs[name].grad = gradient = torch.randn_like(parameter)
            parameter.grad = gradient * (torch.nan if broken else 1)
            for matrix, part in zip(parts[name], separately(name, gradient), strict=True):
                matrix.grad = part
        update_unless(torch.tensor(broken), optimizer, OPTIM.lr)
        for reference in [] if broken else plain:
            reference.step()
    for name, expected in theirs.items():
        moved = (expected - start(name, expected.shape)).norm()
        assert (ours[name] - expected).norm() <= tolerance * moved, name


@pytest.mark.parametrize(("in_bf16", "tolerance"), [(False, 1e-4), (True, 0.05)])
def test_batches_of_matrices_get_what_torch_gives_each(in_bf16, tolerance):
    torch.manual_seed(0)
    shapes = [(24, 16), (16, 24), (16, 16)] * 3 + [(40, 32)]
    ours = [torch.randn(shape) * 10.0**power for power, shape in enumerate(shapes, -5)]
    ours += [torch.randn(16, 24).T, torch.zeros(16, 16)]
    theirs = [matrix.clone() for matrix in ours]
    newton_schulz.orthogonalise(ours, 5, in_bf16, Kernels(muon="batched", muon_batch=2 * 24 * 16))
    newton_schulz.orthogonalise(theirs, 5, in_bf16, REFERENCES)
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("in_bf16", [False, True])
def test_batches_round_a_bf16_matrix_once_as_torch_does(in_bf16):
    torch.manual_seed(0)
    ours = [torch.randn(shape).bfloat16() for shape in [(48, 32), (32, 48)] * 2]
    theirs = [matrix.clone() for matrix in ours]
    newton_schulz.orthogonalise(ours, 1, in_bf16, Kernels(muon="batched"))
    newton_schulz.orthogonalise(theirs, 1, in_bf16, REFERENCES)
    # A second rounding would change a quarter of them. A CPU may sum a batch in another order.
    assert all((a != b).float().mean() < 0.05 for a, b in zip(ours, theirs, strict=True))


def test_a_run_learns_and_resumes_exactly_but_not_as_adamw(fit):
    settings = {"optimizer": "muon", "model": "tiny-moe", "train_steps": 8, "lr": 0.02}
    whole, halves = fit("whole", **settings), fit(**settings, stop_after=3)
    with pytest.raises(MindtrainError, match=r"optim\.name was muon, now adamw"):
        fit(**settings | {"optimizer": "adamw"}, resume=True)
    assert_identical_runs(whole, fit(**settings, resume=True))
    assert series(halves, "loss")[-1] < series(halves, "loss")[0] - 0.5
