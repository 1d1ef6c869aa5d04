import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import mindtrain
from mindtrain import MindtrainError
from mindtrain.checkpoint.folders import saved_steps
from mindtrain.checkpoint.writing import CheckpointWriter
from mindtrain.planning.plan import Plan
from mindtrain.training.callbacks.evaluation import Evaluator
from tests.launching import Job, assert_all_end, torchrun, wait_for_steps
from tests.support import (
    ROOT,
    SMALL,
    assert_identical_runs,
    before_each_step,
    command,
    flags,
    last_checkpoint,
    records,
    series,
    tensors,
)

LONG = {"train_steps": 10**6, "warmup_steps": 3, "dropout": 0.1}


@pytest.fixture
def endless(corpus, tmp_path):
    return ["mindtrain", "fit", *flags(**SMALL | LONG, data=corpus, out_dir=tmp_path / "run")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=str)
def test_a_signal_saves_and_the_printed_command_goes_on(fit, monkeypatch, capsys, number):
    unbroken = fit("unbroken", dropout=0.1)
    handler = signal.getsignal(number)
    with monkeypatch.context() as patch:
        before_each_step(patch, lambda _, step: step == 2 and signal.raise_signal(number))
        run = fit(dropout=0.1)
    assert (saved_steps(run), signal.getsignal(number)) == ([2], handler)
    assert (
        command(capsys, *capsys.readouterr().err.rpartition("To go on: mindtrain ")[2].split())[0]
        == 0
    )
    assert_identical_runs(run, unbroken)


def test_a_running_fit_keeps_others_out_and_ends_its_mlflow_run_on_sigterm(endless, fit, tmp_path):
    import mlflow

    with Job(
        sys.executable,
        "-m",
        *endless,
        "--tracker",
        "mlflow",
        "--json",
        env={"MLFLOW_TRACKING_URI": ""},
    ) as job:
        wait_for_steps(run := tmp_path / "run")
        with pytest.raises(MindtrainError, match="Another run is using"):
            fit(resume=True, **LONG)
        (tracker,) = job.children()
        job.process.terminate()
        result = json.loads(job.finish()[0])
    assert_all_end([tracker], 90)  # On a busy machine it outlasts the run.
    assert (saved_steps(run), result["finished"]) == ([result["step"]], False)
    client = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db")
    assert client.get_run((run / "mlflow_run_id").read_text()).info.status == "KILLED"


def test_a_signal_to_one_process_saves_on_all_ranks(endless, tmp_path):
    with torchrun(2, *endless, "--backend", "fsdp") as job:
        wait_for_steps(run := tmp_path / "run")
        second_rank = next(p for p in job.children() if p.environ().get("RANK") == "1")
        second_rank.send_signal(signal.SIGUSR1)
        _, said = job.finish(timeout=60)
    assert saved_steps(run) == [records(run)[-1]["step"]]
    assert f"To go on: torchrun --nproc_per_node 2 -m mindtrain fit --resume {run}" in said


def test_a_time_limit_saves_and_stops(fit, capsys):
    run = fit(**LONG, time_limit="1s")
    assert saved_steps(run) == [records(run)[-1]["step"]]
    assert "at the time limit. To go on" in capsys.readouterr().err
    assert "time_limit" not in (run / "config.yaml").read_text()


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_kills_at_random_moments_change_nothing(ranks):
    assert "bit-identical" in Job(sys.executable, "-m", "tests.faults", 6, ranks).finish()[0]


@pytest.mark.parametrize("name", ["optimizer.safetensors", "manifest.json"])
def test_a_damaged_newest_checkpoint_is_named_and_passed_over(fit, capsys, name):
    unbroken, run = fit("unbroken"), fit(checkpoint_every=1, stop_after=3)
    content = bytearray((path := last_checkpoint(run) / name).read_bytes())
    content[-200] ^= 1
    path.write_bytes(content)
    mindtrain.fit({"resume": run})
    assert f"{path} is damaged" in capsys.readouterr().err
    assert_identical_runs(run, unbroken)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1500k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "-l", disk], check=True)


@pytest.mark.parametrize("background", [True, False])
def test_a_full_disk_stops_the_run_with_older_checkpoints_intact(
    fit, small_disk, tmp_path, background
):
    settings = {"checkpoint_every": 1, "keep_last": 0, "train_steps": 6}
    with pytest.raises((MindtrainError, OSError), match="No space left"):
        fit("disk/run", **settings, **{"checkpoint.background": background})
    assert [path.name for path in (small_disk / "run/checkpoints").iterdir()] in (
        ["step-00000001"],
        ["step-00000002", "step-00000001"],
        ["step-00000001", "step-00000002"],
    )
    shutil.copytree(small_disk / "run", tmp_path / "roomier")
    assert_identical_runs(fit("roomier", **settings, resume=True), fit("unbroken", **settings))


def test_a_failed_save_in_the_background_stops_the_run(fit):
    run, limits = fit(**LONG, stop_after=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(MindtrainError, match=r"Could not save.*step-00000005.*too large"):
            fit(**LONG, resume=True, checkpoint_every=5, **{"checkpoint.background": True})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert saved_steps(run) == [1]


def test_a_background_save_has_its_own_step_while_training_goes_on(fit, monkeypatch, tmp_path):
    expected, save = tensors(fit("two", stop_after=2)), CheckpointWriter.save

    def late(*args):
        wait_for_steps(tmp_path / "run", 3)
        return save(*args)

    monkeypatch.setattr(CheckpointWriter, "save", late)
    shutil.rmtree(last_checkpoint(run := fit(checkpoint_every=2)))
    torch.testing.assert_close(tensors(run), expected, atol=0, rtol=0)


def test_a_non_finite_step_is_skipped_and_counted(fit, monkeypatch):
    backward, calls = torch.Tensor.backward, iter([1, torch.nan, 1, 1, 1])
    monkeypatch.setattr(
        torch.Tensor, "backward", lambda loss, **options: backward(loss * next(calls, 1), **options)
    )
    monkeypatch.setattr(Plan, "is_traceable", False)
    fit(stop_after=3)
    run = fit(resume=True)
    assert series(run, "skipped_steps") == [0, 1, 1, 1]
    assert series(run, "grad_norm")[1] is None
    assert tensors(run)["optimizer/embedding.step"] == 3


def test_a_moved_run_resumes_and_generates(fit, tmp_path, capsys, monkeypatch):
    unbroken = fit("unbroken")
    moved = shutil.move(fit(stop_after=2), tmp_path / "别处 elsewhere")
    monkeypatch.setenv("MINDTRAIN_CACHE", str(tmp_path / "another machine's"))
    assert command(capsys, "fit", "--resume", moved)[0] == 0
    assert command(capsys, "generate", "--checkpoint", moved, "--prompt", "the")[1].startswith(
        "the"
    )
    assert_identical_runs(moved, unbroken)
    assert not (tmp_path / "run").exists()


def test_a_run_warns_when_it_will_repeat_its_data(fit, capsys):
    fit("twice", epochs=2, stop_after=1)
    assert "Warning" not in capsys.readouterr().err
    fit(epochs=30, stop_after=1)
    assert "repeats its data 30 times" in capsys.readouterr().err


def test_ctrl_c_saves_though_it_has_also_ended_the_reader_of_the_log(endless, tmp_path):
    with subprocess.Popen(
        [sys.executable, "-m", *endless], stderr=subprocess.PIPE, cwd=ROOT
    ) as job:
        try:
            wait_for_steps(run := tmp_path / "run")
            job.stderr.close()
            job.send_signal(signal.SIGINT)
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert saved_steps(run) == [records(run)[-1]["step"]]


def test_a_run_that_dies_in_its_last_evaluation_has_saved_and_evaluates_on_resume(
    fit, monkeypatch, tmp_path
):
    with monkeypatch.context() as patch:
        patch.setattr(Evaluator, "_evaluate", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit()
    assert saved_steps(tmp_path / "run") == [4]
    assert series(fit(resume=True), "val_loss") == series(fit("unbroken"), "val_loss")
