"""A run whose loss blows up says so, and leaves what can still be used."""

import json
import re
from pathlib import Path

import pytest

import mindtrain
from mindtrain import MindtrainError
from mindtrain.checkpoint.folders import saved_steps
from mindtrain.tracking.health import Health
from tests.advice import last_command
from tests.support import (
    SMALL,
    assert_identical_runs,
    command,
    flags,
    records,
    series,
    write_records,
)


@pytest.fixture
def run_it(corpus, tmp_path, capsys):
    def run(*more, **settings):
        words = flags(**SMALL | {"data": corpus} | settings, out_dir=tmp_path / "my run")
        return command(capsys, "fit", *words, *more)

    return run


@pytest.mark.parametrize(("steps", "every"), [(1, 1), (8, 1), (200, 10)])
def test_a_rate_of_five_fails_and_the_printed_command_succeeds(
    run_it, tmp_path, capsys, steps, every
):
    status, out, said = run_it("--json", lr=5, train_steps=steps, log_every=every)
    run, result = tmp_path / "my run", json.loads(out)
    assert (status, result["finished"], result["diverged"]) == (1, False, True)
    assert "has diverged" in said and "No good checkpoint" in said and "Done" not in said
    assert not re.search(r"\d[\d,]{20}", said)
    assert result["step"] <= 40 and saved_steps(run) == [] and not (run / "kept/best").exists()
    assert json.loads((run / "status.json").read_text())["state"] == "failed"
    assert command(capsys, *last_command(said))[0] == 0
    assert saved_steps(run) == [steps] and series(run, "val_loss")[-1] < 6


def test_the_last_good_checkpoint_outlives_keep_last_and_is_named(run_it, tmp_path, capsys):
    settings = {"train_steps": 60, "checkpoint_every": 2, "keep_last": 1}
    run_it(**settings, stop_after=10)
    status, _, said = run_it("--resume", **settings, lr=5)
    good = Path(re.search(r"The last good checkpoint is (.*)\. To go on", said)[1])
    assert (status, good.name, saved_steps(tmp_path / "my run")) == (1, "step-00000010", [10])
    assert command(capsys, *last_command(said))[0] == 0
    assert series(tmp_path / "my run", "val_loss")[-1] < 5


def test_a_gradient_that_is_not_finite_raises_and_keeps_the_good_checkpoint(fit):
    settings = {"checkpoint_every": 1, "keep_last": 1, "train_steps": 30}
    run = fit(**settings, stop_after=3)
    with pytest.raises(MindtrainError, match=r"not finite in the last 5 steps(?s:.*)step-00000003"):
        fit(**settings, resume=True, lr=1e30)
    assert saved_steps(run) == [3] and list(run.glob("checkpoints/set-aside-*-step-00000004"))
    fit(**settings, resume=True)
    assert_identical_runs(run, fit("unbroken", **settings))


def test_no_checkpoint_is_advised_where_there_is_none(fit):
    with pytest.raises(MindtrainError, match="No good checkpoint") as caught:
        fit(lr=1e30, train_steps=30)
    assert "step-0" not in str(caught.value)


def test_a_sweep_goes_on_past_a_rate_that_diverges(corpus, tmp_path):
    results = [
        mindtrain.fit(SMALL | {"data": corpus, "out_dir": tmp_path / str(lr), "lr": lr})
        for lr in (5, 3e-3)
    ]
    assert [result.get("diverged", False) for result in results] == [True, False]
    assert results[0]["val_loss"] > results[1]["val_loss"]
    assert records(tmp_path / "5", "val_loss")


def test_neither_a_spike_nor_memorising_is_divergence():
    health = Health(320, [{"step": 1, "loss": 5.8}, {"step": 10, "loss": 30.0}])
    assert not health.is_sound
    for record in ({"step": 20, "loss": 0.1}, {"step": 20, "val_loss": 25.0}):
        health.observe(record)
        assert health.is_sound


@pytest.mark.parametrize("objective", ["dpo", "kto", "simpo"])
def test_a_ruined_model_that_still_ranks_its_pairs_has_diverged(
    objective, run_it, trained, tmp_path
):
    pairs = [{"prompt": f"a {n}", "chosen": "the cat", "rejected": "a dog"} for n in range(20)]
    data = write_records(tmp_path / "pairs.jsonl", pairs)
    settings = {"objective": objective, "init_from": trained, "max_seq_len": 48, "batch_size": 2}
    more = flags(lr=5, train_steps=22, checkpoint_every=10, log_every=10, val_data=data)
    status, _, said = run_it(*more, **settings, data=data)
    assert status == 1 and "No good checkpoint" in said and "Done" not in said


def test_a_slow_rise_does_not_push_out_the_last_good_checkpoint(run_it, tmp_path):
    rising = {"lr": 8, "warmup_steps": 250, "train_steps": 260, "log_every": 5}
    status, _, said = run_it(**rising, checkpoint_every=5, keep_last=1)
    good = int(re.search(r"The last good checkpoint is .*step-(\d+)\.", said)[1])
    losses = {r["step"]: r["loss"] for r in records(tmp_path / "my run")}
    assert status == 1 and losses[good + 5] < min(losses.values()) + 1.2
    assert saved_steps(tmp_path / "my run") == [good]


def test_the_advice_keeps_what_a_resume_had_changed(run_it, tmp_path, capsys):
    run_it(train_steps=20, schedule="constant")
    words = ["--resume", tmp_path / "my run", *flags(train_steps=50, lr=5, weight_decay=0)]
    assert command(capsys, *last_command(command(capsys, "fit", *words)[2]))[0] == 0
    assert saved_steps(tmp_path / "my run") == [20, 50]
    assert "  weight_decay: 0.0" in (tmp_path / "my run/config.yaml").read_text()


def test_held_out_data_that_was_hard_from_the_start_is_no_divergence():
    figures = [(0, "val_loss", 20.0), (1, "loss", 3.9), (25, "loss", 3.5), (25, "val_loss", 19.9)]
    assert Health(320, [{"step": step, key: value} for step, key, value in figures]).is_sound
