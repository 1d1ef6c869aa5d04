import torch

from mindtrain.backends.loss_scale import LossScale
from tests.support import assert_identical_runs


def test_what_the_machine_lacks_is_said_and_done_without(fit, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    run = fit(compile=True, amp=True)
    said = capsys.readouterr().err
    assert "Not compiling: that needs a C++ compiler" in said
    assert "no fast bf16: using fp32" in said
    assert_identical_runs(run, fit("plain"))


def test_the_loss_scale_moves_as_torchs_does():
    ours, scale, tracker = (
        LossScale(torch.device("cpu"), 10**5),
        torch.tensor(2.0**16),
        torch.tensor(0).int(),
    )
    for step in range(4500):
        finite = step not in (3, 4, 2400)
        ours.update(torch.tensor(finite))
        torch._amp_update_scale_(scale, tracker, torch.tensor(float(not finite)), 2.0, 0.5, 2000)
        assert ours.scale == scale
