import json
import shutil
from pathlib import Path

import pytest
import torch

import mindtrain
from mindtrain.checkpoint import manifest
from mindtrain.config.resolve import load_config
from mindtrain.config.schema import CONFIG_VERSION
from mindtrain.data.chat import examples
from mindtrain.data.storage import shards
from tests.support import command, series

VERSIONS = sorted(Path(__file__).parent.glob("v*"))
# A later version's folder has only what is new in it.
RUNS = [(v.name, run) for v in VERSIONS for run in json.loads((v / "expected.json").read_text())]


@pytest.fixture
def version():
    return "v1"


@pytest.fixture
def stored(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name(version), tmp_path / "stored"))
    monkeypatch.setenv("MINDTRAIN_CACHE", "cache")
    return json.loads(Path("expected.json").read_text())


def test_the_newest_version_has_its_folder():
    newest = max(manifest.VERSION, shards.FORMAT_VERSION, examples.FORMAT_VERSION, CONFIG_VERSION)
    assert len(VERSIONS) >= newest


@pytest.mark.parametrize(("version", "run"), RUNS)
def test_a_stored_run_opens_resumes_and_repeats(stored, run, capsys):
    logits = mindtrain.load(run)[0](torch.arange(6)[None])[0, -1, :8]
    assert logits.tolist() == pytest.approx(stored[run]["logits"], abs=1e-5)
    assert command(capsys, "report", run)[0] == 0

    cached = set(Path("cache/shards").rglob("manifest.json"))
    mindtrain.fit({"resume": run})
    assert series(run, "loss") == pytest.approx(stored[run]["losses"], abs=1e-4)
    assert set(Path("cache/shards").rglob("manifest.json")) == cached

    tokenizer = next(Path(run, "checkpoints").iterdir())
    mindtrain.fit({"config": f"{run}/config.yaml", "tokenizer": tokenizer, "out_dir": "again"})
    assert series("again", "loss") == pytest.approx(stored[run]["losses"], abs=1e-4)


def test_stored_conversations_open_and_equal_those_that_are_read_again(stored, capsys):
    """An older reader may have misread the same file, so its rows are not served."""
    (old,) = Path("cache/conversations").iterdir()
    words = ["prepare", "--config", "dpo/config.yaml", "--init-from", "dpo", "--json"]
    pairs = examples.Examples(old, "pairs", [])
    assert len(pairs) == 5
    assert json.loads(command(capsys, *words)[1])["sha256"] == pairs.sha256


def test_a_run_from_before_budgets_raised_the_batch_size_keeps_its_own(stored):
    saved = manifest.Manifest.read(next(Path("pretrain/checkpoints").iterdir())).settings
    expected = saved["memory"].get("raise_batch_size", False)
    assert load_config({"resume": "pretrain"}).memory.raise_batch_size == expected


@pytest.mark.parametrize("run", ["pretrain", "dpo"])
def test_a_loaded_model_is_a_plain_module(stored, run):
    model, ids = mindtrain.load(run)[0], torch.arange(6)[None]
    exported = torch.export.export(model, (ids,), strict=True).module()
    torch.testing.assert_close(exported(ids), model(ids))
    assert model.norm(model.embedding).shape == model.embedding.shape
