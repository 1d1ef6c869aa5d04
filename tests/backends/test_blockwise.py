"""--step-in-backward, and offload with no library, beside the plain single device."""

import functools
import weakref

import pytest
import torch
from torch import nn

import mindtrain
from mindtrain.backends.blockwise import BlockwiseBackend
from mindtrain.errors import ConfigError
from tests.support import SMALL, assert_identical_runs, records, series, tensors

RECIPE = {"num_layers": 3, "grad_accum": 3, "batch_size": 2, "grad_clip": 0.1, "dropout": 0.1}
IN_BACKWARD, PARKED = {"step_in_backward": True}, {"offload_activations": True}


def assert_same_training(run, plain):
    for key in ("loss", "grad_norm"):
        assert series(run, key) == pytest.approx(series(plain, key), rel=1e-4)
    assert series(run, "val_loss")[-1] == pytest.approx(series(plain, "val_loss")[-1], rel=1e-4)
    torch.testing.assert_close(tensors(run), tensors(plain), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("switches", "recipe"),
    [
        (IN_BACKWARD, {"model": "tiny-moe"}),
        (IN_BACKWARD, {"grad_clip": 0, "model.tie_head": False}),
        (IN_BACKWARD | PARKED | {"offload": "all"}, {"optimizer": "muon"}),
        ({"offload": "optimizer"}, {"optim.class_path": "torch.optim.NAdam"}),
        ({"offload": "all"}, {"lora_rank": 2, "quantize_base": "int8"}),
        (PARKED, {"max_seq_len": 200, "model.ffn_size": 2048, "num_layers": 2, "train_steps": 3}),
    ],
    ids=str,
)
def test_it_leaves_the_result_alone_and_resumes(fit, switches, recipe):
    recipe = RECIPE | recipe
    fit(**recipe, **switches, stop_after=2)
    run = fit(**recipe, **switches, resume=True)
    assert_same_training(run, fit("plain", **recipe))
    assert min(series(run, "grad_norm")) > recipe["grad_clip"]


def test_the_leanest_run_resumes_bit_for_bit(fit):
    lean = {"param_dtype": "bf16", "optimizer": "adamw8bit", "offload": "all", "hidden_size": 64}
    settings = RECIPE | IN_BACKWARD | PARKED | lean | {"precision": "fp32"}
    fit(**settings, stop_after=1)
    assert_identical_runs(fit(**settings, resume=True), fit("unbroken", **settings))


@pytest.mark.parametrize("switches", [IN_BACKWARD, {"offload": "optimizer"}], ids=str)
def test_only_one_block_has_gradients_at_a_time(fit, monkeypatch, switches):
    seen, complete = [], BlockwiseBackend._complete

    def counting(backend, unit):
        seen.append(sum(any(p.grad is not None for p in b.parameters()) for b in backend.blocks))
        return complete(backend, unit)

    monkeypatch.setattr(BlockwiseBackend, "_complete", counting)
    fit(**RECIPE, **switches, train_steps=1)
    assert max(seen) == 1


@pytest.mark.parametrize("switches", [PARKED, PARKED | IN_BACKWARD], ids=str)
def test_a_parked_input_is_freed_before_the_backward_pass(corpus, tmp_path, switches):
    inputs, alive = [], []

    class Watch(mindtrain.Callback):
        def on_start(self, trainer):
            def note(block, arguments):
                inputs.append(weakref.ref(arguments[0].untyped_storage()))

            def count(*_):
                alive.append([ref() is not None for ref in inputs[-4:]])

            for block in trainer.model.blocks:
                block.register_forward_pre_hook(note)
            trainer.model.norm.register_forward_hook(count)

    settings = {"data": corpus, "out_dir": tmp_path / "run", "num_layers": 4, "train_steps": 1}
    mindtrain.fit(SMALL | settings | switches, callbacks=[Watch()])
    assert alive[0][1:3] == [False, False]


class Poisoning(mindtrain.Objective):
    def sums(self, model, batch):
        return {"loss": model.cross_entropy(batch) * torch.nan}


@pytest.mark.parametrize("switches", [IN_BACKWARD, IN_BACKWARD | {"grad_clip": 0}], ids=str)
def test_a_gradient_that_is_not_finite_changes_nothing(corpus, tmp_path, switches):
    settings = SMALL | switches | {"data": corpus, "out_dir": tmp_path / "run", "train_steps": 1}
    mindtrain.fit(settings, objective=Poisoning())
    assert records(tmp_path / "run")[-1]["skipped_steps"] == 1
    assert all(value.isfinite().all() for value in tensors(tmp_path / "run").values())


class Gated(nn.Module):
    """It computes between its blocks, and gives each the same tensor that needs a gradient."""

    def __init__(self, vocabulary):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)
        self.layers = nn.ModuleList(nn.Bilinear(8, 8, 8) for _ in range(3))
        self.layers[0].weight = nn.Parameter(torch.randn(8, 8, 8).mT / 8)  # not contiguous
        self.gate, self.norm = nn.Parameter(torch.randn(8)), nn.LayerNorm(8)

    def forward(self, ids):
        x = self.embedding(ids)
        gate = self.gate.tanh().expand_as(x)
        for layer in self.layers:
            x = self.norm(x + layer(x, gate).mul_(0.9))
        return self.head(x)


def test_a_users_model_offloads_or_is_in_bf16_but_may_be_refused_the_step(corpus, tmp_path):
    def train(name, **switches):
        settings = SMALL | {"data": corpus, "out_dir": tmp_path / name, "grad_accum": 2}
        mindtrain.fit(settings | switches, model=mindtrain.ModelSpec(Gated, "layers"))
        return tmp_path / name

    plain = train("plain")
    assert_same_training(train("offloaded", backend="single", offload="all", **PARKED), plain)
    assert_same_training(train("state", backend="single", offload="optimizer"), plain)
    in_bf16 = train("bf16", param_dtype="bf16", precision="fp32", offload="optimizer")
    assert series(in_bf16, "loss") == pytest.approx(series(plain, "loss"), abs=5e-3)
    with pytest.raises(ConfigError, match=r"computes between them\. Use --offload"):
        train("refused", **IN_BACKWARD)


class Irregular(nn.Module):
    def __init__(self, way, vocabulary):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocabulary, 8), nn.Linear(8, vocabulary)
        self.layers, self.way = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)), way

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + self.layers[0].bias if self.way == "early" else x
        for layer in [*self.layers] * (2 if "loop" in self.way else 1):
            x = layer(x.tanh() if self.way == "loop with more" else x)
        return self.head(x + self.layers[0].bias if self.way == "penalty" else x)


@pytest.mark.parametrize("way", ["loop", "loop with more", "penalty"])
def test_a_model_that_would_lose_gradients_is_refused_or_left_to_a_library(corpus, tmp_path, way):
    spec = mindtrain.ModelSpec(functools.partial(Irregular, way), "layers")
    settings = SMALL | {"data": corpus, "out_dir": tmp_path / "run", "offload": "optimizer"}
    with pytest.raises(ConfigError, match="a block at a time needs"):
        mindtrain.fit(settings | {"backend": "single"}, model=spec)
    assert mindtrain.plan(settings, model=spec)["backend"] == "deepspeed"


def test_the_first_blocks_weight_may_be_used_before_it_but_not_with_the_step(corpus, tmp_path):
    spec = mindtrain.ModelSpec(functools.partial(Irregular, "early"), "layers")

    def norms(name, **switches):
        settings = SMALL | {"data": corpus, "out_dir": tmp_path / name, "backend": "single"}
        mindtrain.fit(settings | switches, model=spec)
        return series(tmp_path / name, "grad_norm")

    assert norms("offloaded", offload="optimizer") == pytest.approx(norms("plain"), rel=1e-5)
    for clip in (0, 1):
        with pytest.raises(ConfigError, match="only through the tensors that they return"):
            norms(f"stepping-{clip}", step_in_backward=True, grad_clip=clip)
