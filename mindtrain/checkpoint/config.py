"""Where a run is kept, and what it starts from."""

import re
from dataclasses import dataclass

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting

LATEST = "latest"
AUTO_INTERVAL = "auto"
_AUTO_SECONDS = 30 * 60
_OFF = ("off", "false", "no", "0")
_DURATION = r"(\d+(?:\.\d+)?) ?(d|h|min|m|s) ?"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def duration_seconds(text: str) -> float | None:
    """Reads a time such as 90m, 2h or 1:30:00."""
    text = re.sub(r"^(\d+):(\d\d):(\d\d)$", r"\1h\2m\3s", text.lower())
    if not re.fullmatch(f"(?:{_DURATION})+", text):
        return None
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in re.findall(_DURATION, text))


@dataclass(frozen=True)
class CheckpointConfig:
    out_dir: str | None = setting(None, "the run folder; default: a new runs/NAME", path=True)
    run_name: str | None = setting(None, "NAME; default: that of the config file, or the model")
    every: int = setting(500, "steps between checkpoints; 0: only at the end", at_least=0)
    interval: str | None = setting(
        AUTO_INTERVAL,
        "also save when this time has passed without a checkpoint, such as 10m, or off; "
        "default: auto, which is 30m, and off with --checkpoint-every 0",
    )
    keep_last: int = setting(2, "checkpoints to keep; 0: all", at_least=0)
    keep_best: bool = setting(True, "keep the one with the best held-out score in RUN/kept/best")
    keep_before_decay: bool = setting(
        True, "also keep the last one at a wsd run's peak rate, from which a longer run goes on"
    )
    background: bool | None = setting(
        None, "save from a copy while training goes on; default: where memory allows"
    )
    resume: str | None = setting(
        None, "a run or checkpoint to go on from; bare: the newest in the out dir", path=True
    )
    new_paths: tuple[str, ...] = setting(
        (), "with --resume, go on with this data in place of the run's", path=True
    )
    init_from: str | None = setting(
        None, "start from this checkpoint's weights and tokenizer", path=True
    )

    def __post_init__(self) -> None:
        check_fields(self, "checkpoint")
        if self.run_name is not None and set(self.run_name) & set("/\\"):
            raise ConfigError("checkpoint.run_name is a name, not a path. Use --out-dir for that.")
        if self.new_paths and not self.resume:
            raise ConfigError("--new-data goes on with a run. Add --resume RUN, or use --data.")
        if self.interval_seconds is None:
            raise ConfigError(
                "--checkpoint-interval takes a time such as 30m or 2h, or off, not "
                f"{self.interval}. For a number of steps, use --checkpoint-every."
            )

    @property
    def has_auto_interval(self) -> bool:
        return str(self.interval).lower() == AUTO_INTERVAL

    @property
    def interval_seconds(self) -> float | None:
        """0 when the run does not save by time."""
        if self.has_auto_interval:
            return _AUTO_SECONDS if self.every else 0
        text = (self.interval or "off").lower()
        return 0 if text in _OFF else duration_seconds(text)
