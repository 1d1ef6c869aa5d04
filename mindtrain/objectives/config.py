"""The objectives' names and settings."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mindtrain.fields import check_fields, setting

OBJECTIVES = {
    "pretrain": "mindtrain.objectives.base:Pretraining",
    "sft": "mindtrain.objectives.base:SupervisedFineTuning",
    "dpo": "mindtrain.objectives.preference:DPO",
    "distill": "mindtrain.objectives.distillation:Distillation",
}


@dataclass(frozen=True)
class ObjectiveConfig:
    name: Literal[(*OBJECTIVES,)] = setting(  # type: ignore[valid-type]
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


def objective_class(name: str) -> Any:
    return pkgutil.resolve_name(OBJECTIVES[name])


@functools.cache
def objective_factory(config: ObjectiveConfig) -> Callable[[], Any]:
    """Equal configs share a factory, and so the planner's cached traces."""
    return functools.partial(objective_class(config.name).from_config, config)
