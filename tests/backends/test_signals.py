"""Signals to a run, to its terminal and to its launcher."""

import itertools
import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

import mindtrain
from mindtrain.checkpoint.folders import newest_valid, saved_steps, step_folder
from mindtrain.training import restarts
from mindtrain.training.callbacks import stopping
from tests.launching import assert_all_end, launch, torchrun, wait_for_steps, wait_until
from tests.support import (
    ROOT,
    SMALL,
    assert_identical_runs,
    before_each_step,
    flags,
    records,
    series,
)


@pytest.fixture
def endless(corpus, tmp_path):
    return ["fit", *flags(**SMALL | {"train_steps": 10**6}, data=corpus, out_dir=tmp_path / "run")]


def assert_saved_its_last_step(run):
    step = records(run)[-1]["step"]
    assert saved_steps(run)[-1] == step
    newest_valid([step_folder(run, step)], weights_only=False)
    mindtrain.fit({"resume": run, "stop_after": step + 1, "backend": "single", "tracker": "none"})
    assert [record["step"] for record in records(run)] == list(range(1, step + 2))


def test_a_closed_terminal_saves(endless, tmp_path):
    ours, terminal = pty.openpty()
    start = "import os, sys; os.login_tty(0); os.execv(sys.executable, sys.orig_argv[:1] + "
    start += "['-m', 'mindtrain'] + sys.argv[1:])"
    words = [*endless, "--json", "--callbacks", "tests.backends.failing_rank.Printer"]
    with subprocess.Popen([sys.executable, "-c", start, *words], stdin=terminal, cwd=ROOT) as job:
        try:
            os.close(terminal)
            shown = b""
            while b"step 3/" not in shown:
                shown += os.read(ours, 4096)
            os.close(ours)
            assert job.wait(60) == 0
        finally:
            job.kill()
    assert_saved_its_last_step(tmp_path / "run")


def test_nohup_is_respected(fit, monkeypatch, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    before_each_step(monkeypatch, lambda *_: signal.raise_signal(signal.SIGHUP))
    assert saved_steps(fit()) == [4]


@pytest.mark.parametrize(("cut", "saved"), [(1, []), (3, [2])])
def test_a_long_step_is_abandoned_and_the_run_is_unchanged(fit, monkeypatch, cut, saved):
    settings = {"dropout": 0.1, "batch_size": 2, "grad_accum": 3}
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "_PATIENCE_SECONDS", 0)
        before_each_step(patch, lambda _, step: step == cut and signal.raise_signal(signal.SIGTERM))
        assert saved_steps(fit(**settings)) == saved
    assert_identical_runs(fit(**settings, resume=True), fit("unbroken", **settings))


@pytest.mark.soak
def test_a_step_is_abandoned_soundly_on_every_backend(corpus, tmp_path):
    backends = [("backend", name) for name in ("ddp", "fsdp", "fairscale")]
    backends += [("zero_stage", stage) for stage in (1, 2, 3)]
    lines = []
    for key, value in backends:
        settings = SMALL | {key: value, "dropout": 0.1, "batch_size": 2, "grad_accum": 3}
        words = ["fit", *flags(**settings, data=corpus), "--out-dir"]
        lines += [
            [*words, f"{value}-unbroken"],
            [*words, f"{value}-cut", "--callbacks", "tests.backends.failing_rank.Impatient"],
            ["fit", "--resume", f"{value}-cut"],
        ]
    _, said = torchrun(2, "tests.backends.fits", json.dumps(lines), cwd=tmp_path).finish()
    assert said.count("Stopped after step 2 on a signal") == len(backends)
    for _, value in backends:
        assert_identical_runs(tmp_path / f"{value}-cut", tmp_path / f"{value}-unbroken")


def test_a_long_evaluation_is_abandoned_and_made_up_for(fit, monkeypatch, capsys):
    from mindtrain.training.callbacks import evaluation

    def signalled(*arguments, scores=evaluation.held_out_scores):
        signal.raise_signal(signal.SIGUSR1)
        return scores(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(stopping, "_PATIENCE_SECONDS", 0)
        patch.setattr(evaluation, "held_out_scores", signalled)
        run = fit()
    assert "Stopped after step 4 on a signal" in capsys.readouterr().err
    assert (saved_steps(run), series(run, "val_loss")) == ([4], [])
    assert series(fit(resume=True), "val_loss") == series(fit("unbroken"), "val_loss")


def cases(*in_ci):
    targets = ("torchrun", "deepspeed", "deepspeed's second process")
    for case in ((t, s) for t in targets for s in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT")):
        yield pytest.param(*case, marks=pytest.mark.slow if case in in_ci else pytest.mark.soak)


@pytest.mark.parametrize(
    ("target", "name"), list(cases(("torchrun", "SIGUSR1"), ("deepspeed", "SIGTERM")))
)
def test_a_signal_to_a_launcher_saves_and_leaves_no_process(endless, tmp_path, target, name):
    run, is_second = tmp_path / "run", "second" in target
    with launch(target, [*endless, "--tracker", "mlflow" if is_second else "none"]) as job:
        wait_for_steps(run)
        wait_until(lambda: not is_second or (run / "mlflow_run_id").exists())
        processes = [psutil.Process(job.process.pid), *job.children()]
        processes[is_second].send_signal(getattr(signal, name))
        assert_all_end(processes)
    if is_second:  # on SIGTERM it signals the tracker's process too
        import mlflow

        client = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db")
        assert client.get_run((run / "mlflow_run_id").read_text()).info.status == "KILLED"
    assert_saved_its_last_step(run)


@pytest.mark.soak
@pytest.mark.parametrize(("launcher", "children"), [("torchrun", 2), ("deepspeed", 1)])
def test_a_launcher_that_dies_at_the_start_leaves_no_process(endless, launcher, children):
    with launch(launcher, endless) as job:
        wait_until(lambda: sum("mindtrain" in p.cmdline() for p in job.children()) >= children)
        processes = job.children()
        job.process.send_signal(signal.SIGUSR1)
        assert_all_end(processes, 60)


# Stand-ins for Slurm's commands: the script's own decisions are what is tested.
SRUN = """#!/bin/bash
trap 'echo "$RESULT"; exit 1' USR1
mkdir -p "$MINDTRAIN_RESTART_NOTES" "run/checkpoints/step-$STEP"
printf run > "$MINDTRAIN_RESTART_NOTES/note"
[ -n "$SIGNAL" ] || { echo "$RESULT"; exit 3; }
kill -USR1 $PPID
for _ in $(seq 600); do sleep 0.1; done
"""


def test_the_slurm_script_requeues_only_an_unfinished_run_that_got_further(tmp_path):
    for name, text in {"srun": SRUN, "scontrol": '#!/bin/sh\necho "$@" | tee -a calls'}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "SLURM_JOB_NUM_NODES": "1"}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"

    def allocation(step, finished, signalled="yes"):
        """Returns the script's status, and whether it requeued the job."""
        (tmp_path / "calls").write_text("")
        result = "" if finished is None else json.dumps({"finished": finished})
        own = {"SIGNAL": signalled, "RESULT": result, "STEP": str(step)}
        ended = subprocess.run(ROOT / "launch/slurm.sh", env=env | own, cwd=tmp_path, timeout=30)
        return ended.returncode, "requeue 7" in (tmp_path / "calls").read_text()

    assert allocation(1, finished=False) == (0, True)
    assert allocation(1, finished=False) == (1, False)
    assert allocation(1, finished=None) == (1, False)
    assert allocation(2, finished=None) == (0, True)  # its last save was cut short
    assert allocation(3, finished=None, signalled="") == (3, False)
    assert allocation(4, finished=True) == (0, False)


def test_a_requeued_job_goes_on_from_its_own_checkpoint_whatever_it_resumed(
    fit, monkeypatch, tmp_path
):
    old = fit("old", stop_after=1)
    monkeypatch.setenv("MINDTRAIN_RESTART_NOTES", str(tmp_path / "notes"))
    monkeypatch.setenv("LOCAL_RANK", "0")
    for stop in (2, 4):
        monkeypatch.setattr(restarts, "_fits", itertools.count())  # as in a new process
        run = fit(resume=old, stop_after=stop)
    assert saved_steps(run) == [2, 4]
