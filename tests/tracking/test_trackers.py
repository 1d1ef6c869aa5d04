import json
import signal
import sys
import time

import psutil
import pytest

from mindtrain import MindtrainError
from mindtrain.config.schema import Config
from mindtrain.data.config import DataConfig
from mindtrain.redaction import redact
from mindtrain.tracking import trackers
from tests.launching import Job, assert_all_end, free_port, wait_until
from tests.support import SMALL, before_each_step, flags, records, series


def test_one_local_mlflow_run_across_a_resume(fit, monkeypatch):
    import mlflow

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    settings = {"tracker": "mlflow", "model": "tiny-moe", "tracking.picture": True}
    run = fit(**settings, stop_after=2)
    client = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db")
    experiment = client.get_experiment_by_name("mindtrain").experiment_id
    assert [r.info.status for r in client.search_runs([experiment])] == ["KILLED"]

    fit(**settings, resume=True)
    (tracked,) = client.search_runs([experiment])
    history = client.get_metric_history(tracked.info.run_id, "loss")
    assert [point.value for point in sorted(history, key=lambda p: p.step)] == series(run, "loss")
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["optim.lr"] == "0.003"
    assert sum(tracked.data.metrics[f"expert_load/{e}"] for e in range(4)) == pytest.approx(1)
    assert tracked.data.metrics["system/system_memory_usage_megabytes"] > 0
    stored = {path.name: path for path in (run / "mlartifacts").rglob("*.*")}
    assert stored["config.yaml"].read_text() == (run / "config.yaml").read_text()
    assert "activations" in stored["memory_plan.txt"].read_text()
    assert stored["step-00000004.txt"].read_text().startswith("prompt: ")
    assert stored["report.png"].read_bytes() == (run / "report.png").read_bytes()
    assert series(run, "loss") == series(fit("untracked", model="tiny-moe"), "loss")


def test_a_failing_tracker_does_not_stop_training(fit, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://user:secret@127.0.0.1")
    heard = []

    def is_reported():
        heard.append(capsys.readouterr().err)
        return "MLflow has not started" in "".join(heard)

    before_each_step(monkeypatch, lambda *_: wait_until(is_reported))
    assert len(records(run := fit(tracker="mlflow"))) == 4
    said = "".join(heard) + capsys.readouterr().err
    assert "MLflow has not recorded everything" in said
    assert "secret" not in said
    assert not any(b"secret" in path.read_bytes() for path in run.rglob("*.*") if path.is_file())


@pytest.mark.parametrize(
    ("victim", "status"),
    [
        pytest.param("worker", "KILLED", marks=pytest.mark.slow),
        pytest.param("run", "FAILED", marks=pytest.mark.soak),
    ],
)
def test_a_kill_does_not_leave_the_mlflow_run_running(corpus, tmp_path, victim, status):
    import mlflow

    run, settings = tmp_path / "run", SMALL | {"train_steps": 10**6, "tracker": "mlflow"}
    words = flags(**settings | {"log_every": 100}, data=corpus, out_dir=run)
    with Job(
        sys.executable, "-m", "mindtrain", "fit", *words, env={"MLFLOW_TRACKING_URI": ""}
    ) as job:
        wait_until(lambda: any(run.glob("mlartifacts/*/*/config.yaml")))
        (worker,) = job.children()
        (worker if victim == "worker" else job.process).kill()
        job.process.terminate()
        _, said = job.finish(succeeds=victim == "worker")
    psutil.wait_procs([worker], 60)
    assert ("MLflow's process was killed" in said) == (victim == "worker")
    client = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db")
    number = (run / "mlflow_run_id").read_text()
    wait_until(lambda: client.get_run(number).info.status != "RUNNING", 90)
    assert client.get_run(number).info.status == status


@pytest.mark.slow
def test_after_a_signal_a_slow_tracker_is_left_to_finish(fit, monkeypatch, capsys):
    import mlflow

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(trackers, "_SECONDS_AFTER_A_SIGNAL", 0)
    before_each_step(monkeypatch, lambda _, step: step == 2 and signal.raise_signal(signal.SIGUSR1))
    earlier = psutil.Process().children()
    run = fit(tracker="mlflow")
    assert "MLflow is still recording" in capsys.readouterr().err
    assert_all_end([child for child in psutil.Process().children() if child not in earlier], 90)
    client = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db")
    tracked = client.get_run((run / "mlflow_run_id").read_text())
    assert (tracked.info.status, tracked.data.metrics["loss"]) == (
        "KILLED",
        series(run, "loss")[-1],
    )


@pytest.mark.slow
def test_a_server_gets_a_run_and_its_death_stalls_nothing(fit, tmp_path, monkeypatch, capsys):
    import mlflow

    address = f"http://127.0.0.1:{(port := free_port())}"
    words = ["-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
    with Job(
        sys.executable, *words, cwd=tmp_path, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "0"}
    ) as server:
        server.wait_until_healthy(address)
        run, client = fit(tracker="mlflow"), mlflow.MlflowClient(address)
        number = (run / "mlflow_run_id").read_text()
        assert client.get_run(number).data.metrics["loss"] == series(run, "loss")[-1]
        assert {"config.yaml", "samples"} <= {a.path for a in client.list_artifacts(number)}

        times = []

        def with_the_server_gone(trainer, step):
            while step == 2 and not (tmp_path / "cut/mlflow_run_id").exists():
                time.sleep(0.2)
            if step == 2:
                server.__exit__()
            times.append(time.monotonic())

        before_each_step(monkeypatch, with_the_server_gone)
        assert len(records(fit("cut", tracker="mlflow", train_steps=40))) == len(times) == 40
    assert "MLflow has not recorded everything" in capsys.readouterr().err


@pytest.mark.slow
def test_tensorboard_gets_each_step_once(fit):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    fit(tracker="tensorboard", stop_after=2)
    run = fit(tracker="tensorboard", resume=True)
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [point.value for point in events.Scalars("loss")] == pytest.approx(series(run, "loss"))
    assert "samples/text_summary" in events.Tags()["tensors"]


@pytest.mark.slow
def test_wandb_records_offline_without_its_key(fit, monkeypatch, tmp_path, capsys):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", key := "5" * 40)
    run = fit(use_wandb=True)
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert "not recorded" not in capsys.readouterr().err
    assert json.dumps(series(run, "loss")[-1]).encode() in log.read_bytes()
    assert not any(key.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


def test_a_missing_tracker_names_its_install_command(fit, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(MindtrainError, match=r'pip install "\.\[wandb\]"'):
        fit(tracker="wandb")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("see https://me:p@ss@host/a.txt now", "see https://REDACTED@host/a.txt now"),
        ("http://h/a?dl=1&X-Amz-Signature=abc&b=2", "http://h/a?dl=1&X-Amz-Signature=REDACTED&b=2"),
        ("['http://h/a.txt?token=abc']", "['http://h/a.txt?token=REDACTED']"),
        ("hf://datasets/a/b@main/c.txt me@host ?key=1", None),
    ],
)
def test_only_the_secrets_of_an_address_are_hidden(text, expected):
    assert redact(text) == (expected or text)


def test_no_token_of_a_data_address_is_saved():
    config = Config(data=DataConfig(paths=("http://127.0.0.1/my file's.txt?t=abc",)))
    assert "file's.txt?t=REDACTED" in config.saved_settings()["data"]["paths"][0]
    assert "abc" not in config.to_yaml()
