import json
import os

import pytest
import torch

from mindtrain import MindtrainError
from mindtrain.backends.loss_scale import LossScale
from mindtrain.backends.process_settings import matmul_precision
from tests.support import assert_identical_runs, before_each_step, command, series


def test_what_the_machine_lacks_is_said_and_done_without(fit, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    run = fit(compile=True, amp=True)
    said = capsys.readouterr().err
    assert "Not compiling: that needs a C++ compiler" in said
    assert "no fast bf16: using fp32" in said
    assert_identical_runs(run, fit("plain"))


def test_a_compiler_that_fails_is_said_and_done_without(fit, monkeypatch, capsys):
    def broken(*arguments, **options):
        raise RuntimeError("no such header")

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    torch.compiler.reset()
    run = fit(compile=True)
    assert capsys.readouterr().err.count("Compiling the blocks failed (RuntimeError: no such") == 1
    assert json.loads((run / "native_options.json").read_text())["in_effect"]["compile"] is False
    assert_identical_runs(run, fit("plain"))


def test_the_run_record_names_the_kernels(fit):
    kernels = json.loads((fit(model="tiny-moe") / "native_options.json").read_text())["kernels"]
    assert kernels.items() >= {"attention": "blocked", "grouped_mm": "torch"}.items()
    assert "packed_attention" not in kernels


def test_fp8_is_refused_unless_it_is_emulated_and_then_trains_as_bf16_does(fit):
    with pytest.raises(MindtrainError, match=r"8\.9 or later.*--force-precision"):
        fit(precision="fp8")
    settings = {"force_precision": True, "train_steps": 12, "grad_accum": 2, "batch_size": 2}
    with pytest.raises(MindtrainError, match=r"multiples of 16.*hidden size is 40"):
        fit(precision="fp8", hidden_size=40, **settings)
    fp8, bf16 = (fit(name, precision=name, **settings) for name in ("fp8", "bf16"))
    assert series(fp8, "loss") == pytest.approx(series(bf16, "loss"), abs=0.03)
    assert series(fp8, "loss") != series(bf16, "loss")
    fit("stopped", precision="fp8", stop_after=5, **settings)
    assert_identical_runs(fit("stopped", resume=True, train_steps=12), fp8)


def process_settings():
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.utils.deterministic.fill_uninitialized_memory,
        torch._dynamo.config.optimize_ddp,
        torch.get_rng_state().tolist(),
        [os.environ.get(name) for name in ("PYTORCH_CUDA_ALLOC_CONF", "LOCAL_RANK")],
    )


def test_process_wide_settings_hold_during_a_fit_and_are_restored_after(fit, monkeypatch):
    def fail(trainer, step):
        raise ZeroDivisionError(process_settings()[:3])

    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    before = process_settings()
    fit(deterministic=True, zero_stage=1, dropout=0.1)
    assert process_settings() == before
    before_each_step(monkeypatch, fail)
    with pytest.raises(ZeroDivisionError, match="True, False, False"):
        fit("failed", deterministic=True, compile=True)
    assert process_settings() == before


def test_tf32_is_restored_however_the_caller_had_set_it(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with matmul_precision("highest"):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_generation_in_bf16_gives_the_likeliest_tokens_of_fp32(trained, capsys):
    words = ["generate", "--checkpoint", trained, "--prompt", "the cat", "--temperature", 0]
    words += ["--max-new-tokens", 2, "--json", "--precision"]
    fp32, bf16 = (json.loads(command(capsys, *words, name)[1]) for name in ("fp32", "bf16"))
    assert fp32["token_ids"] == bf16["token_ids"] != []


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
