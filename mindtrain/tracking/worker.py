"""A program that passes JSON lines from standard input on to a tracking library.

In a process of its own, the library's imports, memory, waits and failures cannot touch the
training. It is run by path and imports nothing of mindtrain's. The first line describes the run;
the others are records, texts and pictures, then a status. Without one, the run has FAILED.
It reports its own failures on standard output.
"""

import json
import os
import secrets
import shutil
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_SECONDS_BETWEEN_RETRIES, _SECONDS_TO_FINISH = 30, 60


class Point(NamedTuple):
    values: dict[str, float]  # They include the step.
    time: float

    @property
    def step(self) -> int:
        return int(self.values["step"])

    def metrics(self) -> Iterator[tuple[str, float]]:
        return ((key, value) for key, value in self.values.items() if key != "step")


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
            os.chdir(folder)  # A relative URI needs no quoting, whatever the folder is called.
        mlflow.set_tracking_uri(server or "sqlite:///mlflow.db")
        self._client = mlflow.MlflowClient()
        run = self._open_run(folder, experiment, local=not server)
        self._id = run.info.run_id
        # A local run's files go where its folder is now, which may not be where it began.
        self._local = None if server else folder / "mlartifacts" / self._id / "artifacts"
        # MLflow refuses to change a parameter, which a resume may do.
        new = {key: value for key, value in params.items() if key not in run.data.params}
        self._client.log_batch(
            self._id, params=[mlflow.entities.Param(k, str(v)) for k, v in new.items()]
        )
        self._monitor = SystemMetricsMonitor(self._id, resume_logging=True)
        self._monitor.collect_metrics()  # Its own first sample comes only after ten seconds.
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
            # This tag opens MLflow's view for training.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            experiment_id = client.create_experiment(name, artifacts, kind)
        run = client.create_run(experiment_id, run_name=folder.name)
        id_file.write_text(run.info.run_id)
        return run

    def log_metrics(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(*metric, int(1000 * p.time), p.step) for p in points for metric in p.metrics()
        ]
        self._client.log_batch(self._id, metrics)

    def log_text(self, name: str, content: str, step: int) -> None:
        if self._local is None:
            return self._client.log_text(self._id, content, name)
        (self._local / name).parent.mkdir(parents=True, exist_ok=True)
        (self._local / name).write_text(content, encoding="utf-8")

    def log_picture(self, path: str) -> None:
        if self._local is None:
            return self._client.log_artifact(self._id, path)
        shutil.copy(path, self._local)

    def close(self, status: str) -> None:
        self._monitor.finish()
        self._client.set_terminated(self._id, status)


class Tensorboard:
    def __init__(self, folder: Path, experiment: str, params: dict[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(folder / "tensorboard", purge_step=step + 1 if step else None)

    def log_metrics(self, points: list[Point]) -> None:
        for point in points:
            for key, value in point.metrics():
                self._writer.add_scalar(key, value, point.step, point.time)
        self._writer.flush()

    def log_text(self, name: str, content: str, step: int) -> None:
        # Text that is not indented would be read as Markdown.
        block = textwrap.indent(content.replace("\r", "\n"), "    ")
        self._writer.add_text(name.partition("/")[0], block, step)

    def log_picture(self, path: str) -> None:
        """The library draws the same curves itself."""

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
        self._run.define_metric("*", step_metric="step")  # Its own step cannot go back.

    def log_metrics(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(point.values)

    def log_text(self, name: str, content: str, step: int) -> None:
        self._run.summary[name.partition("/")[0]] = content

    def log_picture(self, path: str) -> None:
        """The library draws the same curves itself."""

    def close(self, status: str) -> None:
        self._run.finish(int(status == "FAILED"))


LIBRARIES: dict[str, Any] = {"mlflow": Mlflow, "tensorboard": Tensorboard, "wandb": Wandb}


class Outbox:
    """Holds what could not be delivered, so that a server that comes back gets it."""

    def __init__(self, start: dict[str, Any]) -> None:
        self._library, self._folder = LIBRARIES[start.pop("tracker")], Path(start.pop("folder"))
        self._start, self._sink, self._has_tried = start, None, False
        self.waiting: list[dict[str, Any]] = []

    def open(self) -> Any:
        is_first_try, self._has_tried = not self._has_tried, True
        try:
            self._sink = self._sink or self._library(self._folder, **self._start)
        except Exception as failure:
            if is_first_try:
                _report("unopened", failure)
            raise
        return self._sink

    def deliver_metrics(self) -> Any:
        """Metrics go first, so that a store that refuses files does not hold them up."""
        sink = self.open()
        if records := [message for message in self.waiting if "record" in message]:
            sink.log_metrics([Point(dict(_numbers(m["record"])), m["time"]) for m in records])
        self.waiting = [message for message in self.waiting if "record" not in message]
        return sink

    def deliver_files(self, sink: Any) -> None:
        while self.waiting:
            if "text" in (message := self.waiting[0]):
                sink.log_text(message["name"], message["text"], message["step"])
            else:
                sink.log_picture(message["picture"])
            del self.waiting[0]


def main() -> None:
    outbox, status = Outbox(json.loads(sys.stdin.readline())), "FAILED"
    next_try = next_try_of_files = 0.0
    # A kill can cut the last line short.
    for message in (json.loads(line) for line in sys.stdin if line.endswith("\n")):
        if "status" in message:
            status = message["status"]
            break
        outbox.waiting.append(message)
        if (now := time.monotonic()) < next_try:
            continue
        with suppress(Exception):
            next_try = now + _SECONDS_BETWEEN_RETRIES
            sink, next_try = outbox.deliver_metrics(), 0.0
            if now >= next_try_of_files:
                next_try_of_files = now + _SECONDS_BETWEEN_RETRIES
                outbox.deliver_files(sink)
                next_try_of_files = 0.0
    limit = threading.Timer(_SECONDS_TO_FINISH, os._exit, [1])  # The trainer may be gone.
    limit.daemon = True
    limit.start()
    sink = outbox.open()
    try:
        outbox.deliver_files(outbox.deliver_metrics())
    finally:
        sink.close(status)


def _numbers(record: dict[str, Any]) -> Iterator[tuple[str, float]]:
    for key, value in record.items():
        if isinstance(value, list):
            yield from _numbers({f"{key}/{index}": item for index, item in enumerate(value)})
        elif value is not None:
            yield key, float(value)


def _report(event: str, failure: Exception) -> None:
    """Only the type is reported, because the message could quote a password."""
    with suppress(OSError):
        os.write(_to_trainer, f"{event} {type(failure).__name__}\n".encode())


if __name__ == "__main__":
    # Launchers and Slurm signal every process of a job, and the run has yet to send its status.
    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGINT"):
            signal.signal(number, lambda *_: None)  # Unlike SIG_IGN, no child inherits this.
    _to_trainer = os.dup(1)
    os.dup2(2, 1)  # What a library or its children print is discarded.
    try:
        main()
    except Exception as failure:
        _report("failed", failure)
        os._exit(1)  # A library's threads may still be waiting for a server.
