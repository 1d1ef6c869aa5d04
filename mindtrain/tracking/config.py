"""How often a run reports, and to what."""

from dataclasses import dataclass
from typing import Literal

from mindtrain.fields import check_fields, setting


@dataclass(frozen=True)
class TrackingConfig:
    log_every: int = setting(10, "steps between training records", at_least=1)
    tracker: Literal["mlflow", "tensorboard", "wandb", "none"] = setting(
        "mlflow", "mlflow writes to $MLFLOW_TRACKING_URI, else to mlflow.db in the run folder"
    )
    picture: bool = setting(True, "leave report.png in the run folder")
    experiment: str = setting("mindtrain", "the tracker's experiment")

    def __post_init__(self) -> None:
        check_fields(self, "tracking")
