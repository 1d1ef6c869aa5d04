"""A model's start token and its end tokens, beside transformers."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers

import mindtrain
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus
from mindtrain.tokenizer.loading import load_tokenizer
from tests.support import assert_identical_runs, command, last_checkpoint, write_records

TEXTS = ["the cat sees a dog.", "小猫喜欢老师。", "my friend paints"]
TUNE = {"max_seq_len": 64, "batch_size": 2, "train_steps": 4, "log_every": 1, "tracker": "none"}
TUNE |= {"tracking.picture": False, "device": "cpu"}


def as_json(capsys, *words):
    status, out, said = command(capsys, *words, "--json")
    assert status == 0, said
    return json.loads(out)


def test_each_document_starts_as_transformers_starts_it(base_model, tmp_path):
    folder = base_model()
    file = write_records(tmp_path / "a.jsonl", [{"text": text} for text in TEXTS])
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    stream = [token for text in TEXTS for token in (*theirs.encode(text), 0)]
    rows = Corpus(DataConfig((str(file),))).prepare(load_tokenizer(folder), hold_out=False).train
    assert rows[0].input_ids.tolist() == stream[:-1]
    assert rows[0].targets.tolist() == [-100 if token == 1 else token for token in stream[1:]]


def test_eval_gives_the_loss_of_transformers(base_model, tmp_path, capsys):
    folder = base_model()
    (file := tmp_path / "a.txt").write_text(TEXTS[0])
    ids = torch.tensor([[*transformers.AutoTokenizer.from_pretrained(folder).encode(TEXTS[0]), 0]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids, labels=ids).loss
    ours = as_json(capsys, "eval", "--checkpoint", folder, "--data", file)
    assert ours["loss"] == pytest.approx(loss.item(), abs=1e-5)


def test_a_run_saved_without_start_tokens_goes_on_without(base_model, corpus, tmp_path, capsys):
    settings = TUNE | {"init_from": base_model(), "data": corpus, "data.add_bos": False}
    mindtrain.fit(settings | {"out_dir": tmp_path / "whole"})
    mindtrain.fit(settings | {"out_dir": tmp_path / "old", "stop_after": 2})
    manifest = Manifest.read(folder := last_checkpoint(tmp_path / "old"))
    del manifest.settings["data"]["add_bos"]
    manifest.write(folder)
    mindtrain.fit({"resume": tmp_path / "old", "stop_after": 3})
    mindtrain.fit({"resume": tmp_path / "old"})
    assert_identical_runs(tmp_path / "whole", tmp_path / "old")
    words = ["eval", "--checkpoint", tmp_path / "old", "--data", corpus]
    default, off, on = (
        as_json(capsys, *words, *more)["loss"]
        for more in ([], ["--data.add_bos=0"], ["--data.add_bos=1"])
    )
    assert default == off != on


@pytest.mark.parametrize("template", [None, "chatml"])
def test_a_template_that_we_give_starts_with_it_once(base_model, chats, template, tmp_path, capsys):
    settings = {"objective": "sft", "init_from": base_model(), "data": chats}
    mindtrain.fit(TUNE | settings | {"chat_template": template, "out_dir": tmp_path / "run"})
    as_json(capsys, "export", "--checkpoint", tmp_path / "run", "--out", tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    ids = theirs.apply_chat_template([{"role": "user", "content": "a"}])["input_ids"]
    assert ids[:2] == [1, 2]
    words = ["--objective", "sft", "--data", chats, "--init-from", tmp_path / "run", "--show", 1]
    assert "given   '<s><|im_start|>user" in command(capsys, "prepare", *words)[1]


def test_further_end_tokens_stop_and_survive_training_and_export(
    base_model, corpus, tmp_path, capsys
):
    def greedy(model):
        words = ["--prompt", "the cat", "--temperature", 0, "--max-new-tokens", 8]
        return as_json(capsys, "generate", "--checkpoint", model, *words)["token_ids"]

    free = greedy(base_model())
    end = next(token for token in free if token != free[0])
    folder = base_model(ends=[0, end])
    mindtrain.fit(
        TUNE | {"init_from": folder, "data": corpus, "lr": 1e-9, "out_dir": tmp_path / "r"}
    )
    assert greedy(folder) == free[: free.index(end)]
    shutil.rmtree(folder)
    assert greedy(tmp_path / "r") == free[: free.index(end)]
    as_json(capsys, "export", "--checkpoint", tmp_path / "r", "--out", tmp_path / "hf")
    exported = transformers.GenerationConfig.from_pretrained(tmp_path / "hf")
    assert (exported.bos_token_id, exported.eos_token_id) == (1, [0, end])


def test_a_start_token_that_the_tokenizer_never_adds_is_exported_as_it_was(
    base_model, tmp_path, capsys
):
    path = (folder := base_model()) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": None}))
    as_json(capsys, "export", "--checkpoint", folder, "--out", tmp_path / "hf")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "hf").bos_token_id == 1


def test_a_broken_generation_config_is_named(base_model, capsys):
    ((folder := base_model()) / "generation_config.json").write_text("{")
    status, _, said = command(capsys, "generate", "--checkpoint", folder)
    assert status and "generation_config.json is not a JSON object" in said


def test_a_tokenizer_from_elsewhere_keeps_the_models_end_tokens(base_model, tmp_path):
    folder = base_model(ends=[0, 3])
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM")).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    assert mindtrain.load(tmp_path)[1].end_ids == [0, 3]
    (tmp_path / "config.json").write_text("// another program's")
    assert mindtrain.load(folder, tokenizer=tmp_path)[1].end_ids == [0, 3]


@pytest.mark.parametrize(("ends", "is_chat_model"), [([0], False), ([0, 3], True)])
def test_a_base_that_comes_with_a_template_is_still_a_base(
    base_model, ends, is_chat_model, tmp_path, capsys
):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    folder = base_model(ends=ends, template=template)
    as_json(capsys, "export", "--checkpoint", folder, "--out", tmp_path / "a.gguf")
    fields = gguf.GGUFReader(tmp_path / "a.gguf").fields
    assert ("tokenizer.chat_template" in fields) == is_chat_model
