import shutil

import peft
import pytest
import torch

import mindtrain
from mindtrain.interop.sources import open_source
from tests.interop import test_import
from tests.interop.families import saved
from tests.interop.test_export import export
from tests.interop.test_families import TRAINING, assert_same_logits, edit_config, load_theirs
from tests.support import series

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
ADAPTER = "adapter_config.json"


def adapted(base, folder, size=None, **settings):
    model = load_theirs(base)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {"fan_in_fan_out": True, "bias": "all"}),
        ("gpt2", {"fan_in_fan_out": True, "use_dora": True, "modules_to_save": ["wte"]}),
        ("llama3", {"use_rslora": True, "target_modules": ["k_proj"], "layers_to_transform": [1]}),
        ("llama3", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"1.mlp.up_proj": 20}}),
        ("llama3", {"size": 330}),
        ("llama3", {"trainable_token_indices": {"embed_tokens": [5, 2], "lm_head": [9]}}),
        ("qwen2", {"use_dora": True, "bias": "lora_only"}),
        ("qwen2", {"modules_to_save": ["lm_head"]}),
        ("qwen2", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {"trainable_token_indices": [5, 2]}),
        ("qwen2", {"size": 330, "trainable_token_indices": [325]}),
        ("qwen2", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["q_norm"]}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(name, settings, tmp_path):
    base = tmp_path / "base"
    test_import.saved(base, name) if name == "gpt2" else saved(name, base)
    theirs, ids = adapted(base, tmp_path / "adapter", **settings), torch.arange(40)[None]
    assert_same_logits(open_source(str(tmp_path / "adapter")).model()(ids), theirs(ids).logits)


def test_an_adapter_beside_its_base_is_merged(tmp_path, capsys):
    saved("qwen2", tmp_path)
    theirs, ids = adapted(tmp_path, tmp_path), torch.arange(40)[None]
    edit_config(tmp_path, file=ADAPTER, base_model_name_or_path="/moved/away")
    for file in ("", "model.safetensors", "adapter_model.safetensors"):
        assert_same_logits(open_source(str(tmp_path / file)).model()(ids), theirs(ids).logits)
    assert capsys.readouterr().err.count("Merging the adapter") == 1
    (tmp_path / ADAPTER).unlink()
    with pytest.raises(mindtrain.MindtrainError, match=ADAPTER):
        open_source(str(tmp_path))


@pytest.mark.slow
def test_an_adapter_trains_and_exports_and_ours_loads(byte_level, corpus, tmp_path, capsys):
    saved("gemma3", base := tmp_path / "base", byte_level)
    theirs, ids = adapted(base, adapter := tmp_path / "out/adapter"), torch.arange(40)[None]
    edit_config(adapter, file=ADAPTER, base_model_name_or_path="base")
    shutil.copy(base / "config.json", adapter)  # Some trainers leave one there.
    export(capsys, adapter, "hf", tmp_path / "merged")
    assert_same_logits(load_theirs(tmp_path / "merged")(ids).logits, theirs(ids).logits)

    run = tmp_path / "run"
    mindtrain.fit(TRAINING | {"init_from": adapter, "data": corpus, "out_dir": run, "lora_rank": 2})
    assert series(run, "loss")[-1] < series(run, "loss")[0]
    assert "same logits" in export(capsys, run, "peft", tmp_path / "ours")["checked"]
    assert_same_logits(mindtrain.load(tmp_path / "ours")[0](ids), mindtrain.load(run)[0](ids))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"alpha_pattern": {"(": 1}}, ADAPTER),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/moved/away"}, "Set base_model_name_or_path"),
        ({"base_model_name_or_path": "adapter"}, "name each other"),
        ({"base_model_name_or_path": "wider"}, "does not fit model.layers.0"),
        ({"base_model_name_or_path": "shorter"}, "cannot merge"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(changes, message, tmp_path):
    saved("qwen2", tmp_path / "base")
    saved("qwen2", tmp_path / "wider", hidden_size=64)
    saved("qwen2", tmp_path / "shorter", num_hidden_layers=2)
    adapted(tmp_path / "base", tmp_path / "adapter")
    edit_config(tmp_path / "adapter", file=ADAPTER, **changes)
    with pytest.raises(mindtrain.MindtrainError, match=message):
        open_source(str(tmp_path / "adapter")).model()
