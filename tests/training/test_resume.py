import shutil

import pytest

import mindtrain
from mindtrain import MindtrainError
from tests.support import (
    assert_identical_runs,
    last_checkpoint,
    records,
    series,
    tensors,
    write_corpus,
)


@pytest.mark.parametrize(
    "settings",
    [{}, {"model": "tiny-moe"}, {"precision": "fp16", "force_precision": True}],
    ids=["dense", "moe", "fp16"],
)
@pytest.mark.usefixtures("two_threads")
def test_a_stopped_run_ends_bit_identical(fit, settings):
    settings = {"epochs": 2.5, "dropout": 0.1, "batch_size": 4, "grad_accum": 3} | settings
    unbroken = fit("unbroken", **settings)
    steps = len(records(unbroken))
    fit(stop_after=2, **settings)
    run = fit(resume=True, stop_after=steps // 2 + 1, **settings)  # into the second epoch
    assert len(records(run)) < steps
    mindtrain.fit({"resume": run})  # the other settings come from the run
    assert_identical_runs(run, unbroken)


def test_steps_after_the_checkpoint_stand_once(fit):
    unbroken, run = fit("unbroken"), fit(checkpoint_every=2)
    shutil.rmtree(last_checkpoint(run))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    assert_identical_runs(fit(resume=True), unbroken)
    assert len(records(run, "val_loss")) == 1


def test_going_back_to_an_earlier_checkpoint_loses_nothing(fit):
    run = fit(checkpoint_every=2)
    fit(resume=run / "checkpoints" / "step-00000002", lr=1e-4)
    assert (run / "checkpoints" / "set-aside-1-step-00000004" / "model.safetensors").exists()
    assert series(run, "lr")[-1] == pytest.approx(1e-5)


def test_a_bare_resume_with_nothing_to_resume_starts_and_says_so(fit, capsys):
    assert len(records(fit(resume=True))) == 4
    assert "starting from the beginning" in capsys.readouterr().err


def test_a_smaller_micro_batch_keeps_the_global_batch(fit, capsys):
    unbroken = fit("unbroken")
    fit(stop_after=2)
    run = fit(resume=True, batch_size=2, grad_accum=1)
    assert "Keeping the global batch of 8 rows" in capsys.readouterr().err
    assert series(run, "grad_norm") == pytest.approx(series(unbroken, "grad_norm"), rel=1e-5)


def test_a_run_can_be_made_longer(fit, capsys):
    fit()
    assert len(records(fit(resume=True))) == 4
    assert "nothing to do" in capsys.readouterr().err
    assert [r["step"] for r in records(fit(resume=True, train_steps=6))] == [1, 2, 3, 4, 5, 6]
    assert "train.steps was 4, now 6" in capsys.readouterr().err


def test_what_cannot_be_resumed_is_named(fit, tmp_path, trained):
    run = fit(stop_after=2, vocab_size=310)
    other = write_corpus(tmp_path / "other.jsonl", seed=1)
    for change, message in [
        ({"num_layers": 3}, "model.num_layers was 2, now 3"),
        ({"seed": 5}, "train.seed was 0, now 5"),
        ({"data": other}, "other data: data.paths was"),
        ({"tokenizer": last_checkpoint(trained)}, "was trained with tokenizer"),
    ]:
        with pytest.raises(MindtrainError, match=message):
            fit(resume=True, vocab_size=310, **change)
    assert len(records(run)) == 2


def test_init_from_takes_weights_and_tokenizer_only(trained, tmp_path):
    other = write_corpus(tmp_path / "other.jsonl", seed=1)
    settings = {"init_from": trained, "data": other, "train_steps": 1, "tracker": "none"}
    run = tmp_path / "run"
    mindtrain.fit(settings | {"out_dir": run, "lr": 1e-9, "max_seq_len": 16})
    before, after = tensors(trained), tensors(run)
    assert after["model/embedding"].allclose(before["model/embedding"], atol=1e-7)
    assert after["optimizer/embedding.step"] == 1
    assert mindtrain.load(run)[1].sha256 == mindtrain.load(trained)[1].sha256
    with pytest.raises(MindtrainError, match="hidden_size was 32, now 64"):
        mindtrain.fit(settings | {"out_dir": tmp_path / "wider", "hidden_size": 64})


def test_the_saved_config_repeats_the_run(fit, tmp_path):
    run = fit(model="tiny-moe", dropout=0.1, batch_size=2, grad_accum=2, seed=3)
    mindtrain.fit({"config": run / "config.yaml", "out_dir": tmp_path / "again"})
    assert_identical_runs(run, tmp_path / "again")


def test_a_run_stopped_before_its_first_checkpoint_restarts_with_its_own_settings(fit):
    unbroken, run = fit("unbroken", seed=4), fit(seed=4)
    shutil.rmtree(run / "checkpoints")
    mindtrain.fit({"resume": True, "out_dir": run})
    assert_identical_runs(run, unbroken)


def test_a_bare_resume_overwrites_no_foreign_file(fit, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text("mine")
    with pytest.raises(MindtrainError, match="of its own"):
        fit(resume=True)
    assert [p.read_text() for p in (tmp_path / "run").iterdir()] == ["mine"]


def test_a_bare_resume_that_names_no_run_lists_them(fit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit("runs/mine")
    with pytest.raises(MindtrainError, match="--resume runs/mine"):
        mindtrain.fit({"resume": True})


def test_a_run_inside_its_data_folder_resumes_without_its_tokenizer_file(fit, tmp_path, trained):
    (tmp_path / "data").mkdir()
    write_corpus(tmp_path / "data/corpus.jsonl")
    tokenizer = shutil.copy(last_checkpoint(trained) / "tokenizer.model", tmp_path / "t.model")
    run = fit("data/run", data=tmp_path / "data", tokenizer=tokenizer, stop_after=2)
    tokenizer.unlink()
    assert mindtrain.fit({"resume": run})["step"] == 4
    assert "t.model" in (run / "config.yaml").read_text()
