import pytest

from tests.support import records, series


def test_one_local_run_across_a_resume(fit, monkeypatch):
    import mlflow

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run = fit(tracker="mlflow", model="tiny-moe", stop_after=2)
    client = mlflow.MlflowClient(f"sqlite:///{run}/mlflow.db")
    experiment = client.get_experiment_by_name("mindtrain").experiment_id
    assert [r.info.status for r in client.search_runs([experiment])] == ["KILLED"]

    fit(tracker="mlflow", model="tiny-moe", resume=True)
    (tracked,) = client.search_runs([experiment])
    history = client.get_metric_history(tracked.info.run_id, "loss")
    assert [point.value for point in sorted(history, key=lambda p: p.step)] == series(run, "loss")
    assert tracked.info.status == "FINISHED"
    assert tracked.data.params["optim.lr"] == "0.003"
    assert sum(tracked.data.metrics[f"expert_load/{e}"] for e in range(4)) == pytest.approx(1)


def test_a_failing_tracker_does_not_stop_training(fit, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://user:secret@127.0.0.1")
    assert len(records(fit(tracker="mlflow"))) == 4
    said = capsys.readouterr().err
    assert "MLflow has stopped recording" in said
    assert "secret" not in said
