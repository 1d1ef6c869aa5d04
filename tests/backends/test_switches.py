import inspect
import json
import os
import pkgutil
import re
import sys
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from mindtrain import MindtrainError
from mindtrain.backends import deepspeed_state
from mindtrain.backends.launcher import prefer_expandable_segments
from mindtrain.backends.torch_backend import TorchBackend
from tests.support import ROOT, SMALL, command, flags, series


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "ddp", "zero_stage": 2}, "no --zero-stage. Use --backend deepspeed"),
        ({"backend": "fairscale", "offload": "all"}, "no --offload"),
        ({"backend": "fsdp", "step_in_backward": True}, "no --step-in-backward"),
        ({"quantize_base": "nf4"}, "Add --lora-rank"),
        ({"quantize_base": "nf4", "lora_rank": 2, "zero_stage": 2}, "Use --backend fsdp"),
        ({"param_dtype": "bf16", "optim.class_path": "torch.optim.SGD"}, "round stochastically"),
        ({"backend": "fsdp", "offload": "optimizer"}, "Use --offload all"),
        ({"cuda_graphs": True}, "Add --compile"),
        ({"zero_stage": 0}, "Use --backend ddp"),
        ({"zero_stage": 2, "offload": "all"}, "Use --zero-stage 3"),
        ({"deepspeed_config": {"gradient_accumulation_steps": 4}}, "use --grad-accum"),
        ({"deepspeed_config": {"zero_optimization": {"stage": 3}}}, "use --zero-stage"),
        ({"deepspeed_config": {"bf16": True}}, "use --precision"),
        ({"deepspeed_config": {"optimizer": {"type": "Adam"}}}, "use --optimizer"),
        ({"deepspeed_config": {"zero_optimization": {"overlap_com": 1}}}, "refuses.*overlap_com"),
        ({"deepspeed_config": {"gradient_cliping": 1}}, "mean gradient_clipping"),
        ({"deepspeed_config": "{oops"}, "line 1: not valid JSON"),
    ],
)
def test_a_wrong_combination_is_refused_with_the_cure(fit, tmp_path, settings, message):
    with pytest.raises(MindtrainError, match=message):
        fit(**settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": "ddp"},
        {"backend": "fairscale"},
        {"backend": "fsdp", "offload": "all"},
        {"backend": "deepspeed", "offload": "optimizer"},
        {"zero_stage": 3, "offload": "all"},
    ],
    ids=str,
)
def test_every_backend_runs_on_one_device_with_no_launcher(fit, settings):
    recipe = {"dropout": 0.1, "grad_accum": 2, "eval_every": 2}
    run, single = fit(**recipe, **settings, grad_checkpointing=True), fit("single", **recipe)
    for key in ("loss", "grad_norm", "val_loss"):
        assert series(run, key) == pytest.approx(series(single, key), rel=1e-4)


def test_deepspeed_keys_can_stand_in_the_yaml(corpus, tmp_path, capsys):
    text = "backend:\n  deepspeed_config:\n    zero_optimization: {reduce_bucket_size: 5e3}"
    (tmp_path / "c.yaml").write_text(text)
    words = flags(**SMALL, data=corpus, config=tmp_path / "c.yaml", out_dir=tmp_path / "run")
    assert command(capsys, "fit", *words)[0] == 0
    native = json.loads((tmp_path / "run/native_options.json").read_text())
    assert native["config"]["zero_optimization"]["reduce_bucket_size"] == 5000


def test_verify_gives_its_verdict_as_the_exit_status(corpus, capsys, monkeypatch):
    words = ["verify", *flags(**SMALL, data=corpus)]
    status, out, _ = command(capsys, *words)
    assert (status, "OK" in out) == (0, True)
    monkeypatch.setattr(TorchBackend, "_global_norm", lambda self, norm: 2 * norm)
    status, out, _ = command(capsys, *words)
    assert (status, "FAILED" in out) == (1, True)


def test_a_missing_extra_names_its_install_command(fit, monkeypatch):
    monkeypatch.setitem(sys.modules, "fairscale", None)
    with pytest.raises(MindtrainError, match=re.escape('pip install ".[fairscale]"')):
        fit(backend="fairscale")


def test_the_users_allocator_setting_wins(monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    prefer_expandable_segments()
    assert "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
    monkeypatch.delenv("PYTORCH_ALLOC_CONF")
    prefer_expandable_segments()
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == "expandable_segments:True"


@pytest.mark.parametrize("name", deepspeed_state.PRIVATE_NAMES)
def test_deepspeed_still_has_the_private_names_that_we_use(name):
    owner, attribute = re.fullmatch(r"(.*?)[.:](\w+)", name).groups()
    owner = pkgutil.resolve_name(owner)
    assert hasattr(owner, attribute) or f".{attribute} =" in inspect.getsource(owner), (
        f"DeepSpeed {version('deepspeed')} no longer has {name}: adapt backends/deepspeed*.py."
    )


def test_the_tested_deepspeed_is_the_one_that_the_extra_names():
    wanted = Requirement(re.search(r"deepspeed>=\S+", (ROOT / "setup.cfg").read_text())[0])
    assert wanted.specifier.contains(version("deepspeed"))


def test_only_the_backends_import_torch_distributed():
    sources = [p for p in (ROOT / "mindtrain").rglob("*.py") if p.parent.name != "backends"]
    assert [p.name for p in sources if "torch.distributed" in p.read_text()] == []
