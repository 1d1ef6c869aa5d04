"""A program that passes JSON lines from standard input on to MLflow.

In a process of its own, MLflow's imports, memory, waits and failures cannot touch the training.
It is run by path and imports nothing of mindtrain's. The first line describes the run; the others
are records, then a status. If the trainer dies first, the run ends as FAILED.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def main() -> None:
    import mlflow
    from mlflow.entities import Metric, Param

    start = json.loads(sys.stdin.readline())
    folder = Path(start["folder"])
    server = os.environ.get("MLFLOW_TRACKING_URI")
    if not server:
        os.chdir(folder)  # a relative URI needs no quoting, whatever the folder is called
    client = mlflow.MlflowClient(server or "sqlite:///mlflow.db")
    run = _open_run(client, folder, start["experiment"], local=not server)
    run_id = run.info.run_id
    # MLflow refuses to change a parameter, which a resume may do.
    params = [Param(k, str(v)) for k, v in start["params"].items() if k not in run.data.params]
    client.log_batch(run_id, params=params)

    status = "FAILED"
    for line in sys.stdin:
        message = json.loads(line)
        if "status" in message:
            status = message["status"]
            break
        step, moment = message.pop("step"), int(1000 * message.pop("time", time.time()))
        client.log_batch(run_id, [Metric(k, v, moment, step) for k, v in _numbers(message)])
    client.set_terminated(run_id, status)


def _open_run(client: Any, folder: Path, experiment_name: str, local: bool) -> Any:
    from mlflow.exceptions import MlflowException

    id_file = folder / "mlflow_run_id"
    if id_file.exists():
        try:
            run = client.get_run(id_file.read_text().strip())
            client.update_run(run.info.run_id, status="RUNNING")
            return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
    if experiment := client.get_experiment_by_name(experiment_name):
        experiment_id = experiment.experiment_id
    else:
        artifacts = (folder / "mlartifacts").as_uri() if local else None
        experiment_id = client.create_experiment(experiment_name, artifacts)
    run = client.create_run(experiment_id, run_name=folder.name)
    id_file.write_text(run.info.run_id)
    return run


def _numbers(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, list):
            yield from _numbers({f"{key}/{index}": item for index, item in enumerate(value)})
        elif value is not None:
            yield key, float(value)


if __name__ == "__main__":
    try:
        main()
    except Exception as failure:
        print(type(failure).__name__)  # its text could quote a URI with a password
        sys.exit(1)
