"""What the run may use."""

import re
from dataclasses import dataclass

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting

_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


@dataclass(frozen=True)
class MemoryConfig:
    budget: str | None = setting(
        None, "choose settings that fit this, such as 24GiB, or auto for the device's free memory"
    )
    raise_batch_size: bool = setting(
        True,
        "on a GPU, `auto` may go above the batch size; a --batch-size or --grad-accum given over "
        "a config's budget turns this off",
    )
    report: bool = setting(False, "print the memory plan before training")

    def __post_init__(self) -> None:
        check_fields(self, "memory")
        self.budget_bytes(free=0)

    @property
    def is_auto(self) -> bool:
        return (self.budget or "").lower() == "auto"

    def budget_bytes(self, free: int) -> int | None:
        """GB means GiB, as on a card's box."""
        if self.budget is None:
            return None
        if self.is_auto:
            return free
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmgt])i?b?", self.budget.strip().lower())
        if match:
            return int(float(match[1]) * 1024 ** _UNITS[match[2]])
        if self.budget.isdecimal() and int(self.budget[:20]) >= 2**20:
            return int(self.budget[:20])
        raise ConfigError(
            f"--memory-budget takes auto, or a size such as 24GiB, not {self.budget}."
        )
