import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import mindtrain
from mindtrain.interop.sources import open_source
from mindtrain.model.presets import from_preset
from tests.model.test_against_transformers import CASES, SHAPE, randomised
from tests.support import command, series

FILES = [
    "minimind2/pretrain_64.pth",
    "minimind2/pretrain_64_moe.pth",
    "minimind3/pretrain_64.pth",
    "minimind3/pretrain_64_moe.pth",
    pytest.param("train-llm-from-scratch/base_pretrained.pt", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("name", FILES)
def test_a_published_file_gives_its_logits_generates_and_trains_on(
    name, shared, corpus, tmp_path, capsys, hub
):
    file = shared / "checkpoints" / name
    tokenizer = file.parent if "minimind" in name else hub("openai-community/gpt2", "tokenizer*")
    expected = load_file(file.with_suffix(".expected.safetensors"))
    logits = mindtrain.load(file, tokenizer)[0](expected["input_ids"])
    torch.testing.assert_close(logits[..., :256], expected["logits"], atol=1e-4, rtol=0)

    words = ["generate", "--checkpoint", file, "--tokenizer", tokenizer, "--prompt", "你好"]
    result = json.loads(command(capsys, *words, "--max-new-tokens", 4, "--seed", 0, "--json")[1])
    assert len(result["token_ids"]) == 4
    run = tmp_path / "run"
    mindtrain.fit(
        {"init_from": file, "tokenizer": tokenizer, "data": corpus, "out_dir": run}
        | {"max_seq_len": 32, "train_steps": 4, "log_every": 1, "lr": 1e-2, "tracker": "none"}
    )
    assert series(run, "loss")[-1] < series(run, "loss")[0]
    assert mindtrain.load(run)[0](expected["input_ids"]).shape == logits.shape


def test_other_forms_of_those_files(shared, tmp_path, capsys):
    folder, ids = shared / "checkpoints", torch.arange(9)[None]
    plain = folder / "minimind3/pretrain_64.pth"
    state = {f"module._orig_mod.{k}": v for k, v in torch.load(plain).items()}
    torch.save({"model": state, "step": 3}, tmp_path / "resume.pth")
    assert (
        open_source(str(tmp_path / "resume.pth")).model()(ids).equal(mindtrain.load(plain)[0](ids))
    )
    mindtrain.load(plain, folder / "minimind2")
    assert "other generation's" in capsys.readouterr().err
    with pytest.raises(mindtrain.MindtrainError, match="--tokenizer"):
        mindtrain.load(tmp_path / "resume.pth")

    with torch.serialization.safe_globals([torch.torch_version.TorchVersion]):
        new = torch.load(folder / "train-llm-from-scratch/base_pretrained.pt")["model_state_dict"]
    old = {name: value for name, value in new.items() if ".attn.proj." not in name}
    torch.save({"model_state_dict": old, "config": {}}, tmp_path / "old.pt")
    heads = torch.randn(2, 16)
    assert open_source(str(tmp_path / "old.pt")).model().blocks[0].attention.out(heads).equal(heads)


def saved(folder, case="llama", shard="1GB", **changes):
    preset, overrides, their_config = CASES[case]
    config = their_config(from_preset(preset, **SHAPE, **overrides))
    config.update(changes)
    theirs = randomised(config)
    theirs.save_pretrained(folder, max_shard_size=shard)
    return theirs


YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        *((case, {}) for case in CASES),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": YARN, "max_position_embeddings": 256}),
        ("gpt2", {"tie_word_embeddings": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("shard", ["1GB", "20KB"])
def test_a_transformers_folder_gives_its_logits(tmp_path, case, changes, shard):
    theirs, ids = saved(tmp_path, case, shard, **changes), torch.randint(96, (2, 80))
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard == "20KB")
    ours = open_source(str(tmp_path)).model()
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)


def test_stacked_experts_and_pickled_weights(tmp_path):
    theirs, ids = saved(tmp_path, "qwen3-moe top 2"), torch.randint(96, (2, 9))
    (tmp_path / "model.safetensors").unlink()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    torch.testing.assert_close(open_source(str(tmp_path)).model()(ids), theirs(ids).logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "model_type = 'mamba'"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"sliding_window": 16}, "sliding_window = 16"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 8}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": YARN | {"mscale": 0.7}}, "mscale"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "auto_map"),
        ({"hidden_size": "wide"}, "hidden_size must be int"),
        ({"num_hidden_layers": 1}, r"does not implement: model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"lacks model\.layers\.2\."),
        ({"num_hidden_layers": 10**9}, "far more"),
        ({"intermediate_size": 8}, r"gate_proj\.weight is"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, message):
    saved(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(mindtrain.MindtrainError, match=message):
        open_source(str(tmp_path))


def test_no_code_runs_and_a_broken_file_is_named(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"model": Maker()}, tmp_path / "code.pth")
    torch.save({"a": torch.zeros(9999)}, tmp_path / "other.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:999])
    save_file({"model.embed_tokens.weight": torch.zeros(4, 8)}, tmp_path / "part.safetensors")
    for name, message in {
        "code.pth": "no code from a file is run|not a whole",
        "other.pth": "neither MiniMind's",
        "cut.pth": "not a whole",
        "part.safetensors": "lacks",
    }.items():
        with pytest.raises(mindtrain.MindtrainError, match=message):
            mindtrain.load(tmp_path / name)
    assert not (tmp_path / "made").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_hub_model_gives_transformers_logits_and_text(name, hub, capsys):
    folder = hub(name, "*.json", "model.safetensors", "merges.txt")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(
        "The capital of France", return_tensors="pt"
    )
    ours, _ = mindtrain.load(name)
    torch.testing.assert_close(ours(inputs.input_ids), theirs(**inputs).logits, atol=1e-3, rtol=0)
    expected = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)[0, -20:].tolist()
    words = ["generate", "--checkpoint", name, "--prompt", "The capital of France", "--json"]
    result = command(capsys, *words, "--temperature", 0, "--max-new-tokens", 20)[1]
    assert json.loads(result)["token_ids"] == expected
