import io
import json
import math
import shutil

import peft
import pytest
import torch
import transformers

import mindtrain
from tests.support import (
    ROOT,
    assert_identical_runs,
    command,
    flags,
    records,
    series,
    tensors,
    write_records,
)

STAGES = {
    "sft": {"objective": "sft"},
    "lora": {"objective": "sft", "lora_rank": 2, "dropout": 0.1},
    "dpo": {"objective": "dpo"},
    "dpo with lora": {"objective": "dpo", "lora_rank": 2, "grad_checkpointing": "block"},
    "distill": {"objective": "distill"},
    **{name: {"objective": name} for name in ("orpo", "simpo", "kto", "reward")},
    "reward with lora": {"objective": "reward", "lora_rank": 2},
}
BASE = {"max_seq_len": 96, "batch_size": 2, "train_steps": 6, "lr": 3e-3, "log_every": 1}
BASE |= {"tracker": "none", "tracking.picture": False, "device": "cpu"}


@pytest.fixture
def tune(trained, pairs, tmp_path):
    def run(name="run", **settings):
        teacher = {"teacher": trained} if settings["objective"] == "distill" else {}
        start = {"init_from": trained, "data": pairs, "out_dir": tmp_path / name}
        mindtrain.fit(BASE | start | teacher | settings)
        return tmp_path / name

    return run


@pytest.mark.parametrize("stage", STAGES)
def test_it_learns_and_resumes_exactly_with_its_start_gone(stage, tune, trained, tmp_path):
    whole, start = tune("whole", **STAGES[stage]), shutil.copytree(trained, tmp_path / "start")
    halves = tune(**STAGES[stage], init_from=start, stop_after=3)
    shutil.rmtree(start)
    mindtrain.fit({"resume": halves})
    assert_identical_runs(whole, halves)
    assert series(whole, "loss")[-1] < series(whole, "loss")[0]
    assert math.isfinite(series(whole, "val_bpb")[-1])


@pytest.mark.parametrize("stage", ["sft", "dpo", "distill", "orpo", "simpo", "reward"])
def test_packing_changes_neither_loss_nor_gradient(stage, tune):
    once = STAGES[stage] | {"train_steps": 1, "batch_size": 23}
    unpacked = tune("unpacked", **once, packing=False)
    # One row that holds all 23, so that a step is the same conversations.
    packed = tune(**once | {"batch_size": 1, "max_seq_len": 1300})
    for key in ("tokens", "loss", "grad_norm"):
        assert series(packed, key) == pytest.approx(series(unpacked, key), rel=1e-5)


def test_dpo_starts_at_ln_2_and_its_accuracy_rises(tune):
    log = records(tune(objective="dpo"))
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert (log[-1]["accuracy"], log[-1]["margin"] > 0.1) == (1, True)


@pytest.mark.parametrize("stage", STAGES)
def test_verify_takes_it(stage, trained, pairs, capsys):
    settings = BASE | STAGES[stage] | {"data": pairs, "init_from": trained, "grad_accum": 2}
    teacher = ["--teacher", trained] * (stage == "distill")
    assert command(capsys, "verify", *flags(**settings), *teacher, "--verify-steps", 2)[0] == 0


@pytest.mark.parametrize(
    ("model", "targets"),
    [("tiny", []), ("tiny", ["q", "v_proj", "up"]), ("gpt2-124m", ["q,v,down"]), ("tiny-moe", [])],
)
def test_lora_trains_adapters_alone_and_peft_loads_them(
    fit, tune, model, targets, tmp_path, capsys
):
    base = fit("base", **{"model": model, "num_layers": 2, "model.num_heads": 4})
    run = tune(
        objective="sft", init_from=base, lora_rank=3, lora_alpha=9, lora_targets=targets, lr=0.02
    )
    before, after = tensors(base), tensors(run)
    assert all(value.equal(after[key]) for key, value in before.items() if key.startswith("model/"))
    others = [key for key in after if key.startswith("optimizer/") and "_proj_" not in key]
    assert {key.rpartition(".")[0] for key in others} == {"optimizer/embedding_rows"}
    assert len(after["model/embedding_rows"]) == 2  # the template's start and end of a turn
    for source, form, out in ((base, "hf", "hf"), (run, "peft", "peft"), (run, "hf", "merged")):
        words = ["export", "--checkpoint", source, "--format", form, "--out", tmp_path / out]
        assert "same logits" in command(capsys, *words)[1]
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(30)[None]
    ours = mindtrain.load(run)[0](ids)
    assert not torch.allclose(ours, load(tmp_path / "hf")(ids).logits, atol=1e-2)
    adapted = peft.PeftModel.from_pretrained(load(tmp_path / "hf"), tmp_path / "peft")
    for theirs in (adapted, load(tmp_path / "merged")):
        torch.testing.assert_close(theirs(ids).logits, ours, atol=1e-4, rtol=0)
    again = tune("again", objective="sft", init_from=run, lr=1e-12, train_steps=1)
    assert series(again, "val_loss") == pytest.approx(series(run, "val_loss")[-1:] * 2, abs=1e-5)


def test_mistakes_are_named(fit, tune, trained):
    with pytest.raises(mindtrain.MindtrainError, match="another tokenizer"):
        tune(objective="distill", teacher=fit("other", vocab_size=300))
    for settings, message in [
        ({"objective": "sft", "teacher": trained}, "Add --objective distill"),
        ({"objective": "sft", "data": []}, "Add --data"),
        ({"objective": "sft", "max_seq_len": 4}, "Raise --max-seq-len"),
        ({"objective": "sft", "lora_rank": 2, "lora_targets": "x"}, "cannot adapt x"),
        ({"objective": "sft", "lora_rank": 2, "optimizer": "muon"}, "LoRA freezes"),
    ]:
        with pytest.raises(mindtrain.MindtrainError, match=message):
            tune(**settings)


def test_a_student_takes_its_teachers_tokenizer(fit, trained):
    run = fit(objective="distill", teacher=trained, vocab_size=999)
    assert mindtrain.load(run)[1].sha256 == mindtrain.load(trained)[1].sha256
    assert series(run, "kl")[-1] < series(run, "kl")[0]


def test_chat_answers_as_taught_stops_and_keeps_within_its_context(
    tune, tmp_path, capsys, monkeypatch
):
    turn = [{"role": "user", "content": "a dog"}, {"role": "assistant", "content": "小猫 sees"}]
    file = write_records(tmp_path / "a.jsonl", [{"messages": turn * n} for n in (1, 2, 2, 1)])
    run = tune(objective="sft", data=file, train_steps=60, lr=1e-2)
    monkeypatch.setattr("sys.stdin", io.StringIO("a dog\n" * 5 + "龘" * 99 + "\n/clear\na dog\n"))
    status, out, said = command(capsys, "chat", "--checkpoint", run, "--temperature", 0)
    assert (status, out) == (0, "小猫 sees\n" * 6)
    assert "Forgot the oldest" in said
    assert "Shorten it" in said
    assert "Cut off" not in said
    command(capsys, "export", "--checkpoint", run, "--format", "gguf", "--out", tmp_path / "g")
    modelfile = (tmp_path / "g/Modelfile").read_text()
    assert "{{ else }}<|im_start|>user\n{{ .Content }}<|im_end|>\n{{ end }}" in modelfile
    assert 'PARAMETER stop "<|im_end|>"' in modelfile


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "objective"), [("sft", "sft"), ("preference", "dpo")])
def test_every_real_file_trains_as_it_is(fit, shared, folder, objective, capsys):
    for file in sorted((shared / "data" / folder).iterdir()):
        tokenizer = shared / "checkpoints/minimind3"
        run = fit(
            file.stem,
            data=file,
            objective=objective,
            tokenizer=tokenizer,
            max_seq_len=512,
            batch_size=2,
        )
        assert all(map(math.isfinite, series(run, "loss")))
        if "kto" in file.name:
            undesirable = sum(not record["label"] for record in json.loads(file.read_text()))
            assert f"Skipped {undesirable} undesirable" in capsys.readouterr().err


@pytest.mark.slow
def test_the_pipeline_goes_from_text_to_a_chat(corpus, pairs, tmp_path):
    import os
    import subprocess

    shrunk = {"PRETRAIN": "--model tiny --train-steps 3", "SFT": "--train-steps 3"}
    shrunk = {
        key: f"{value} --batch-size 1 --grad-accum 1 --compile 0" for key, value in shrunk.items()
    }
    done = subprocess.run(
        [ROOT / "launch/pipeline.sh", corpus, pairs, tmp_path / "out"],
        input="a dog\n",
        env=os.environ | shrunk,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert "bits per byte" in done.stdout
    assert (tmp_path / "out/hf-step-00000003/model.safetensors").exists()


@pytest.mark.slow
def test_a_recipe_goes_from_text_to_a_chat(corpus, pairs, tmp_path):
    import os
    import subprocess

    quick = "--train-for 5s --tracker none --tracking.picture 0"
    shrunk = {"DATA": f"--data {corpus} --vocab-size 320", "PRETRAIN": quick}
    shrunk["SFT"] = f"{quick} --data {pairs} --compile 0 --max-seq-len 128"
    words = [ROOT / "launch/recipe.sh", "3090", "en", tmp_path / "out"]
    done = subprocess.run(
        words, input="a dog\n", env=os.environ | shrunk, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stderr.count("chosen   For 5s") == 2
    assert (tmp_path / "out/sft/kept/best/model.safetensors").exists()
