"""What the model learns."""

from dataclasses import dataclass
from typing import Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal["pretrain", "sft", "dpo", "distill"] = setting(
        "pretrain", "from text, conversations, preference pairs, or a teacher"
    )
    dpo_beta: float = setting(0.1, "DPO: how strongly the model is held to its reference", above=0)
    teacher: str | None = setting(None, "distill: the model to learn from", path=True)
    distill_temperature: float = setting(2.0, "distill: softens both distributions", above=0)
    teacher_weight: float = setting(
        0.5, "distill: the teacher's share of the loss", at_least=0, at_most=1
    )

    def __post_init__(self) -> None:
        check_fields(self, "objective")
        if self.name == "distill" and not self.teacher:
            raise ConfigError("--objective distill needs a model to learn from: --teacher PATH.")
        if self.teacher and self.name != "distill":
            raise ConfigError("--teacher is for distillation. Add --objective distill.")
