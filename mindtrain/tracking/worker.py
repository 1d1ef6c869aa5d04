"""A program that passes JSON lines from standard input on to a tracking library.

In a process of its own, the library's imports, memory, waits and failures cannot touch the
training. It is run by path and imports nothing of mindtrain's. The first line describes the run;
the others are records, texts and pictures, then a status. Without one, the run has FAILED.
"""

import json
import os
import secrets
import sys
import textwrap
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

_SECONDS_BETWEEN_RETRIES = 30
Numbers = dict[str, float]


class Mlflow:
    def __init__(self, folder: Path, experiment: str, params: dict[str, Any], step: int) -> None:
        # With its own seven retries, a server that has gone would hold up the end for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        import mlflow
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        server = os.environ.get("MLFLOW_TRACKING_URI")
        if not server:
            os.chdir(folder)  # a relative URI needs no quoting, whatever the folder is called
        mlflow.set_tracking_uri(server or "sqlite:///mlflow.db")
        self._client = mlflow.MlflowClient()
        run = self._open_run(folder, experiment, local=not server)
        self._id = run.info.run_id
        # MLflow refuses to change a parameter, which a resume may do.
        new = {key: value for key, value in params.items() if key not in run.data.params}
        self._client.log_batch(
            self._id, params=[mlflow.entities.Param(k, str(v)) for k, v in new.items()]
        )
        self._monitor = SystemMetricsMonitor(self._id, resume_logging=True)
        self._monitor.collect_metrics()  # at once, as its own first comes after ten seconds
        self._monitor.publish_metrics(self._monitor.aggregate_metrics())
        self._monitor.start()

    def _open_run(self, folder: Path, name: str, local: bool) -> Any:
        from mlflow.exceptions import MlflowException

        client, id_file = self._client, folder / "mlflow_run_id"
        if id_file.exists():
            try:
                run = client.get_run(id_file.read_text().strip())
                client.update_run(run.info.run_id, status="RUNNING")
                return run
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        if experiment := client.get_experiment_by_name(name):
            experiment_id = experiment.experiment_id
        else:
            artifacts = (folder / "mlartifacts").as_uri() if local else None
            experiment_id = client.create_experiment(name, artifacts)
        run = client.create_run(experiment_id, run_name=folder.name)
        id_file.write_text(run.info.run_id)
        return run

    def numbers(self, values: Numbers, step: int, moment: float) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(key, value, int(1000 * moment), step) for key, value in values.items()]
        self._client.log_batch(self._id, metrics)

    def text(self, name: str, content: str, step: int) -> None:
        self._client.log_text(self._id, content, name)

    def picture(self, path: str) -> None:
        self._client.log_artifact(self._id, path)

    def close(self, status: str) -> None:
        self._monitor.finish()
        self._client.set_terminated(self._id, status)


class Tensorboard:
    def __init__(self, folder: Path, experiment: str, params: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None)

    def numbers(self, values: Numbers, step: int, moment: float) -> None:
        for key, value in values.items():
            self._writer.add_scalar(key, value, step, moment)
        self._writer.flush()

    def text(self, name: str, content: str, step: int) -> None:
        # Indented, or it would be read as Markdown.
        block = textwrap.indent(content.replace("\r", "\n"), "    ")
        self._writer.add_text(name.partition("/")[0], block, step)

    def picture(self, path: str) -> None:
        """It draws the same curves itself."""

    def close(self, status: str) -> None:
        self._writer.close()


class Wandb:
    def __init__(self, folder: Path, experiment: str, params: dict[str, Any], step: int) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        if not (id_file := folder / "wandb_run_id").exists():
            id_file.write_text(secrets.token_hex(8))
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", experiment),
            name=folder.name,
            dir=folder,
            id=id_file.read_text().strip(),
            resume="allow",
            config=params,
            allow_val_change=True,
        )
        self._run.define_metric("*", step_metric="step")  # its own step cannot go back on resume

    def numbers(self, values: Numbers, step: int, moment: float) -> None:
        self._run.log(values | {"step": step})

    def text(self, name: str, content: str, step: int) -> None:
        self._run.summary[name.partition("/")[0]] = content

    def picture(self, path: str) -> None:
        """It draws the same curves itself."""

    def close(self, status: str) -> None:
        self._run.finish(int(status == "FAILED"))


LIBRARIES: dict[str, Any] = {"mlflow": Mlflow, "tensorboard": Tensorboard, "wandb": Wandb}


def main() -> None:
    start = json.loads(sys.stdin.readline())
    sink = LIBRARIES[start.pop("tracker")](Path(start.pop("folder")), **start)
    waiting: deque[dict[str, Any]] = deque()
    status, next_try = "FAILED", 0.0
    for message in map(json.loads, sys.stdin):
        if "status" in message:
            status = message["status"]
            break
        waiting.append(message)
        if time.monotonic() >= next_try:  # a server that comes back gets what it has missed
            with suppress(Exception):
                _deliver(waiting, sink)
            next_try = time.monotonic() + _SECONDS_BETWEEN_RETRIES * bool(waiting)
    _deliver(waiting, sink)
    sink.close(status)


def _deliver(waiting: deque[dict[str, Any]], sink: Any) -> None:
    while waiting:
        message = waiting[0]
        if "text" in message:
            sink.text(message["name"], message["text"], message["step"])
        elif "picture" in message:
            sink.picture(message["picture"])
        else:
            values = dict(_numbers(message["record"]))
            sink.numbers(values, int(values.pop("step")), message["time"])
        waiting.popleft()


def _numbers(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, list):
            yield from _numbers({f"{key}/{index}": item for index, item in enumerate(value)})
        elif value is not None:
            yield key, float(value)


if __name__ == "__main__":
    verdict, sys.stdout = sys.stdout, sys.stderr  # nobody reads what a library prints
    try:
        main()
    except Exception as failure:
        print(type(failure).__name__, file=verdict, flush=True)  # its text could quote a password
        os._exit(1)  # a library's threads may still be waiting for a server
