"""A frozen base in bf16, 8 or 4 bits, and how a run stores it."""

import json
import os
import shutil
import weakref

import pytest
import torch
import torch.nn.functional as F

import mindtrain
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.kernels.choice import Kernels
from mindtrain.kernels.quantized import quantize
from mindtrain.kernels.stored import Widened, stored_linear
from tests.support import SMALL, assert_identical_runs, command, last_checkpoint, series

CPU = torch.device("cpu")


def test_nf4_is_torchaos():
    from torchao.quantization import to_nf4

    matrix = torch.randn(256, 128)
    ours, theirs = quantize(matrix, "nf4", CPU), to_nf4(matrix)
    assert (ours.codes.flatten() != theirs.quantized_data).float().mean() < 1e-3
    assert (ours.to(torch.float32) - theirs.get_original_weight()).norm() < 0.01 * matrix.norm()


@pytest.mark.parametrize(("kind", "error"), [("nf4", 0.1), ("int8", 0.01)])
def test_odd_shapes_and_rows_of_zeros_are_quantized(kind, error):
    matrix = torch.randn(3, 5, 24) * torch.tensor([0, 1, 100])[:, None, None]
    restored = quantize(matrix, kind, CPU).to(torch.float32)
    assert not restored[0].any()
    assert (restored - matrix).norm() < error * matrix.norm()


@pytest.mark.parametrize("kind", ["bf16", "nf4", "int8", "widened"])
def test_a_product_in_tiles_is_that_with_the_whole_matrix_and_keeps_none_of_it(kind):
    weight = torch.randn(200, 64).bfloat16().requires_grad_(kind == "bf16")
    stored = quantize(weight, kind, CPU) if kind in ("nf4", "int8") else weight
    whole = stored.to(torch.float32)
    if kind == "widened":
        stored = Widened(weight, torch.randn(200, 8))
        whole = torch.cat((whole, stored.columns), dim=1)
    x, saved = torch.randn(2, 5, whole.shape[1], requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = stored_linear(x, stored, Kernels(stored="tiled", tile=1))
    assert not any(t.dtype == torch.float32 and t.numel() >= weight.numel() for t in saved)
    inputs, grad = [x, weight][: 1 + weight.requires_grad], torch.randn(2, 5, 200)
    outcomes = [(y, *torch.autograd.grad(y, inputs, grad)) for y in (result, F.linear(x, whole))]
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-2)


@pytest.fixture
def tune(corpus, trained, tmp_path):
    def run(name="run", **settings):
        own = {key: SMALL[key] for key in SMALL if key not in ("model", "hidden_size")}
        own |= {"data": corpus, "init_from": trained, "out_dir": tmp_path / name, "lora_rank": 2}
        mindtrain.fit(own | settings)
        return tmp_path / name

    return run


@pytest.mark.parametrize(
    "base",
    [{"quantize_base": "nf4", "model.lora_token_ids": [1, 2]}, {"param_dtype": "bf16"}],
    ids=["nf4", "bf16"],
)
def test_it_learns_resumes_and_merges_into_the_model_that_was_trained(tune, base, corpus, capsys):
    settings = base | {"precision": "fp32", "val_data": corpus}
    tune(**settings, stop_after=2)
    run = tune(**settings, resume=True)
    assert_identical_runs(run, tune("unbroken", **settings))
    assert series(run, "loss") == pytest.approx(
        series(tune("exact", val_data=corpus), "loss"), abs=0.05
    )
    merged = command(capsys, "eval", "--checkpoint", run, "--data", corpus, "--json")[1]
    assert json.loads(merged)["loss"] == pytest.approx(series(run, "val_loss")[-1], abs=1e-4)
    for form in ("hf", "peft"):
        words = ("export", "--checkpoint", run, "--format", form, "--out", run / form, "--json")
        assert "gives the same logits" in json.loads(command(capsys, *words)[1])["checked"]


def test_loading_holds_one_matrix_in_full_precision_at_a_time(tune, monkeypatch):
    read, given, alive = Checkpoint.weights.fget, [], []

    def watched(checkpoint):
        def weight(name, shape):
            alive.append(sum(ref() is not None for ref in given))
            given.append(weakref.ref(tensor := read(checkpoint)(name, shape)))
            return tensor

        return weight

    monkeypatch.setattr(Checkpoint, "weights", property(watched))
    tune(quantize_base="nf4", train_steps=1)
    assert len(alive) > 10 and not any(alive)


def test_a_teacher_is_quantized_too(fit, trained):
    settings = {"objective": "distill", "teacher": trained}
    exact, small = fit("exact", **settings), fit(**settings, quantize_base="int8")
    assert series(small, "kl") != series(exact, "kl")
    assert series(small, "kl") == pytest.approx(series(exact, "kl"), rel=0.02)


def bases(run):
    return {file.stat().st_ino for file in run.glob("checkpoints/*/base.safetensors")}


def test_a_run_writes_its_base_once_and_each_checkpoint_is_whole(tune, tmp_path):
    every = {"checkpoint_every": 1, "keep_last": 0}
    tune(**every, stop_after=2)
    run = tune(**every, resume=True)
    assert (len(list(run.glob("checkpoints/*"))), len(bases(run))) == (4, 1)
    sizes = [(last_checkpoint(run) / f"{n}.safetensors").stat().st_size for n in ("model", "base")]
    assert sizes[0] < sizes[1] / 5
    ids, copy = torch.arange(6)[None], shutil.copytree(last_checkpoint(run), tmp_path / "copy")
    expected = mindtrain.load(run)[0](ids)
    shutil.rmtree(run)
    assert mindtrain.load(copy)[0](ids).equal(expected)


def test_without_hard_links_the_base_is_written_again(tune, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    run = tune(checkpoint_every=1, keep_last=0)
    assert len(bases(run)) == 4
    assert capsys.readouterr().err.count("cannot be linked") == 1
    assert_identical_runs(run, tune("other", checkpoint_every=0))
