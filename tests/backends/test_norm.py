"""The gradient's norm beside float64's, at sizes where torch's own is wrong on a CPU."""

import pytest
import torch

from mindtrain.backends.norm import total_norm
from mindtrain.training.verify import _clip
from tests.support import series


def gradients():
    generator = torch.Generator().manual_seed(0)
    shapes = [(6401, 512), (4096,), (7, 3), (), (0, 5)]
    tensors = [torch.randn(shape, generator=generator) ** 3 for shape in shapes]
    return [*tensors, tensors[0][:100].T]


def in_float64(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).double().norm().item()


def test_the_norm_does_not_depend_on_how_tensors_are_cut():
    whole = gradients()
    halves = [part for tensor in whole for part in tensor.flatten().chunk(2)]
    for tensors in (whole, halves):
        assert total_norm(tensors).item() == pytest.approx(in_float64(whole), rel=2e-7)
    assert total_norm([]) == 0
    assert not total_norm([*whole, torch.tensor([torch.nan])]).isfinite()


def test_the_reference_of_verify_clips_by_the_true_norm():
    model = torch.nn.ParameterList(map(torch.zeros_like, gradients()))
    for parameter, gradient in zip(model, gradients(), strict=True):
        parameter.grad = gradient.clone()
    assert _clip(model, 2.0) == pytest.approx(in_float64(gradients()), rel=2e-7)
    assert in_float64([parameter.grad for parameter in model]) == pytest.approx(2.0, rel=5e-7)


def test_a_fit_logs_the_true_norm(fit, monkeypatch):
    from mindtrain.backends.torch_backend import TorchBackend

    expected, clip = [], TorchBackend._clip

    def watched(backend):
        expected.append(in_float64(backend._local_gradients()))
        return clip(backend)

    monkeypatch.setattr(TorchBackend, "_clip", watched)
    run = fit(train_steps=1, num_layers=1, batch_size=1, **{"model.ffn_size": 16384})
    assert series(run, "grad_norm") == pytest.approx(expected, rel=3e-7)
