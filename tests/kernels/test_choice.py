import pytest
import torch

from mindtrain.kernels import attention, norm, probe
from mindtrain.kernels.choice import Workload, choose_kernels
from mindtrain.kernels.hardware import Hardware

CPU, BF16, FP16, FP32 = torch.device("cpu"), torch.bfloat16, torch.float16, torch.float32
T4, RTX_3090, H100, B200 = (Hardware("cuda", c) for c in [(7, 5), (8, 6), (9, 0), (10, 0)])


@pytest.mark.parametrize(
    ("hardware", "work", "expected"),
    [
        (H100, Workload(BF16, 64), {"attention": "cudnn", "rope": "triton"}),
        (H100, Workload(BF16, 64, deterministic=True), {"attention": "flash"}),
        (H100, Workload(BF16, 256), {"attention": "efficient"}),
        (H100, Workload(FP32, 64, is_packed=True), {"packed_attention": "reference"}),
        (H100, Workload(BF16, 64, (640, 1728)), {"grouped_mm": "torch"}),
        (H100, Workload(BF16, 64, (640, 1729)), {"grouped_mm": "triton"}),
        (H100, Workload(FP16, 64, (640, 1728)), {"grouped_mm": "triton"}),
        (B200, Workload(BF16, 64, (640, 1728)), {"grouped_mm": "triton"}),
        (RTX_3090, Workload(BF16, 64, compiled=True), {"attention": "flash", "rope": "reference"}),
        (RTX_3090, Workload(BF16, 64, fp8=True), {"linear": "fp8_emulated"}),
        (T4, Workload(FP16, has_muon=True), {"muon": "batched", "cross_entropy": "reference"}),
        (T4, Workload(FP16, 64, (8, 8)), {"attention": "efficient", "grouped_mm": "reference"}),
        (Hardware("cpu"), Workload(FP32, 64, (8, 7)), {"grouped_mm": "reference", "norm": "lean"}),
        (Hardware("mps"), Workload(FP32, 64), {"attention": "sdpa", "norm": "fused"}),
    ],
)
def test_the_choice_follows_device_and_dtype(hardware, work, expected):
    assert choose_kernels(hardware, work).names().items() >= expected.items()


@pytest.mark.parametrize("dtype", [FP32, BF16], ids=str)
def test_correct_kernels_pass_the_probe(dtype):
    work = Workload(dtype, 10, (16, 16), has_window=True, fp8=True, tf32=True)
    assert list(probe.failures(Hardware("cpu"), work, CPU)) == []


def test_a_users_model_gets_only_the_loss_head_and_the_optimizers_kernel():
    work = Workload(BF16, is_packed=True, fp8=True, has_8bit_state=True)
    assert choose_kernels(H100, work).names() == {
        "loss_head": "chunked_fp32_out",
        "cross_entropy": "triton",
        "adamw8bit": "triton",
    }
    assert list(probe.failures(Hardware("cpu"), work, CPU)) == []


def test_the_probe_finds_a_window_that_is_one_too_wide(monkeypatch):
    right = attention._windowed_attention
    monkeypatch.setattr(attention, "_windowed_attention", lambda *a: right(*a[:-1], a[-1] + 1))
    found = probe.failures(Hardware("cpu"), Workload(FP32, 8, has_window=True), CPU)
    assert [failure[:2] for failure in found] == [("attention", "blocked")]


@pytest.mark.parametrize(("factor", "cause"), [(1.1, "by 10%"), (torch.nan, "by nan%")])
def test_the_probe_finds_a_wrong_gradient(monkeypatch, factor, cause):
    backward = norm._LeanRMSNorm.backward
    wrong = staticmethod(lambda ctx, grad: backward(ctx, grad * factor))
    monkeypatch.setattr(norm._LeanRMSNorm, "backward", wrong)
    found = list(probe.failures(Hardware("cpu"), Workload(FP32, 8), CPU))
    assert found == [("norm", "lean", f"it differs from the reference {cause}")]
