"""What a run needs from outside its folder, and the work before its first step."""

import os
import shutil
import signal

import pytest

import mindtrain
from mindtrain import MindtrainError
from mindtrain.checkpoint.folders import saved_steps
from mindtrain.objectives import preference
from tests.advice import last_command
from tests.support import SMALL, assert_identical_runs, before_each_step, command, write_records


@pytest.mark.parametrize("repeats_command", [False, True])
def test_a_distillation_outlives_its_teachers_checkpoint(fit, capsys, repeats_command):
    teaching = {"train_steps": 6, "keep_last": 1, "checkpoint_every": 2}
    teacher = fit("teacher", **teaching, stop_after=2)
    settings = {"objective": "distill", "teacher": teacher}
    unbroken, run = fit("unbroken", **settings), fit(**settings, stop_after=2)
    fit("teacher", **teaching, resume=True)
    assert saved_steps(teacher) == [6]
    capsys.readouterr()
    fit(**settings, resume=True) if repeats_command else mindtrain.fit({"resume": run})
    assert "recipe changes" not in capsys.readouterr().err
    assert_identical_runs(run, unbroken)
    assert not list(run.glob("kept/teacher-*/optimizer*"))
    mindtrain.fit({"config": run / "config.yaml", "out_dir": run.with_name("again")})
    assert_identical_runs(run.with_name("again"), unbroken)


def test_a_run_outlives_its_reward_model(reinforce, sorter, tmp_path):
    rewarding = {"objective": "reward", "data": sorter[1], "init_from": sorter[0]["init_from"]}
    mindtrain.fit(rewarding | {"train_steps": 2, "tracker": "none", "out_dir": tmp_path / "judge"})
    settings = {"reward": [str(tmp_path / "judge")], "train_steps": 2}
    unbroken, run = reinforce("unbroken", **settings), reinforce(**settings, stop_after=1)
    shutil.rmtree(tmp_path / "judge")
    mindtrain.fit({"resume": run})
    assert_identical_runs(run, unbroken)


def test_what_is_gone_is_named_by_its_role(fit, corpus, tmp_path, monkeypatch):
    first = fit("first")
    student = fit("student", objective="distill", teacher=first, stop_after=2)
    tuned = fit("tuned", init_from=first, train_steps=1)
    for folder in (first, *student.glob("kept/teacher-*")):
        shutil.rmtree(folder)
    with pytest.raises(MindtrainError, match=r"the teacher \(--teacher\)"):
        mindtrain.fit({"resume": student})
    with pytest.raises(MindtrainError, match=r"first weights \(--init-from\)"):
        mindtrain.fit({"config": tuned / "config.yaml", "out_dir": tmp_path / "again"})
    monkeypatch.setenv("MINDTRAIN_CACHE", str(tmp_path / "cache"))
    mindtrain.fit(SMALL | {"out_dir": tmp_path / "own", "stop_after": 1}, data=[corpus.read_text()])
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(MindtrainError, match=r"needs its data.*same data= again"):
        mindtrain.fit({"resume": tmp_path / "own"})


DAMAGE = {
    "deleted": lambda files: [file.unlink() for file in files],
    "cut to nothing": lambda files: [os.truncate(file, 0) for file in files],
    "without tokens": lambda files: [file.unlink() for file in files if file.suffix == ".bin"],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("objective", ["pretrain", "sft"])
def test_an_emptied_cache_is_built_again(fit, corpus, tmp_path, monkeypatch, damage, objective):
    monkeypatch.setenv("MINDTRAIN_CACHE", str(cache := tmp_path / "cache"))
    chats = [{"prompt": f"a {n}", "response": "the cat", "text": f"the cat {n}"} for n in range(30)]
    data = write_records(tmp_path / "data.jsonl", chats)
    settings = {
        "objective": objective,
        "data": shutil.make_archive(tmp_path / "z", "zip", tmp_path, data.name),
    }
    first = fit("first", **settings, train_steps=1)
    DAMAGE[damage]([file for file in cache.rglob("*") if file.is_file()])
    assert_identical_runs(fit(**settings, train_steps=1), first)


def test_a_run_goes_on_when_its_cache_is_deleted_under_it(fit, tmp_path, monkeypatch):
    unbroken = fit("unbroken")
    monkeypatch.setenv("MINDTRAIN_CACHE", str(cache := tmp_path / "cache"))
    held_out = write_records(tmp_path / "val.jsonl", [{"text": "a dog sees the cat."}])
    before_each_step(monkeypatch, lambda *_: shutil.rmtree(cache, ignore_errors=True))
    assert_identical_runs(fit(), unbroken)
    assert saved_steps(fit("other", val_data=held_out)) == [4]


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_a_stop_in_the_scoring_pass_says_so_and_keeps_its_work(
    fit, trained, tmp_path, capsys, monkeypatch, objective
):
    pairs = [{"prompt": f"a {n}", "chosen": "the cat", "rejected": "a dog"} for n in range(20)]
    data = write_records(tmp_path / "pairs.jsonl", pairs)
    settings = {"objective": objective, "init_from": trained, "data": data, "batch_size": 2}
    settings |= {"max_seq_len": 48, "train_steps": 2}
    score, calls, stop_at = preference.log_likelihoods, [], []

    def counted(*arguments):
        calls.append(1)
        if len(calls) in stop_at:
            signal.raise_signal(signal.SIGTERM)
        return score(*arguments)

    monkeypatch.setattr(preference, "log_likelihoods", counted)
    unbroken = fit("unbroken", **settings)
    whole, stop_at[:] = len(calls), [len(calls) + 3]
    capsys.readouterr()
    run = fit(**settings)
    said = capsys.readouterr().err
    assert "Stopped while scoring the data on a signal, with 6 of" in said and not saved_steps(run)
    status, _, said = command(capsys, *last_command(said))
    assert (status, len(calls)) == (0, 2 * whole) and "Going on after the 6 of" in said
    assert_identical_runs(run, unbroken)
    assert not list(run.glob("*.safetensors"))
