"""Where a run is kept, and what it starts from."""

from dataclasses import dataclass

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting

LATEST = "latest"


@dataclass(frozen=True)
class CheckpointConfig:
    out_dir: str | None = setting(None, "the run folder; default: a new runs/NAME", path=True)
    run_name: str | None = setting(None, "NAME; default: that of the config file, or the model")
    every: int = setting(500, "steps between checkpoints; 0: only at the end", at_least=0)
    keep_last: int = setting(2, "checkpoints to keep; 0: all", at_least=0)
    background: bool | None = setting(
        None, "save from a copy while training goes on; default: where memory allows"
    )
    resume: str | None = setting(
        None, "a run or checkpoint to go on from; bare: the newest in the out dir", path=True
    )
    init_from: str | None = setting(
        None, "start from this checkpoint's weights and tokenizer", path=True
    )

    def __post_init__(self) -> None:
        check_fields(self, "checkpoint")
        if self.run_name is not None and set(self.run_name) & set("/\\"):
            raise ConfigError("checkpoint.run_name is a name, not a path. Use --out-dir for that.")
