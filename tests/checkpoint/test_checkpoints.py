import json
import shutil

import pytest
import torch

import mindtrain
from mindtrain import MindtrainError
from tests.support import last_checkpoint, tensors


def test_retention_keeps_the_newest(fit):
    run = fit(checkpoint_every=1, keep_last=3, train_steps=5)
    assert sorted(p.name[-1] for p in (run / "checkpoints").iterdir()) == ["3", "4", "5"]


def test_a_checkpoint_is_enough_on_its_own(trained, tmp_path):
    model, tokenizer = mindtrain.load(shutil.copytree(last_checkpoint(trained), tmp_path / "c"))
    stored = tensors(trained)
    assert all(p.equal(stored[f"model/{name}"]) for name, p in model.named_parameters())
    assert not model.training
    ids = tokenizer.encode("小猫 sees")
    assert tokenizer.decode(ids) == "小猫 sees"
    assert model(torch.tensor([ids])).shape == (1, len(ids), 320)


def test_a_newer_format_is_refused(trained, tmp_path):
    path = shutil.copytree(last_checkpoint(trained), tmp_path / "c") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 99}))
    with pytest.raises(MindtrainError, match="Upgrade"):
        mindtrain.load(path.parent)


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json", "tokenizer.model"])
def test_damage_is_named(trained, tmp_path, name):
    path = shutil.copytree(last_checkpoint(trained), tmp_path / "c") / name
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(MindtrainError, match=f"{name} is damaged"):
        mindtrain.load(path.parent)
