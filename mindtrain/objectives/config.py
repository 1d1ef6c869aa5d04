"""The objectives' names and settings."""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from mindtrain.fields import check_fields, setting
from mindtrain.objectives.policy_config import PolicyConfig, parse_reward

OBJECTIVES = {
    "pretrain": "mindtrain.objectives.base:Pretraining",
    "sft": "mindtrain.objectives.base:SupervisedFineTuning",
    "dpo": "mindtrain.objectives.preference:DPO",
    "distill": "mindtrain.objectives.distillation:Distillation",
    "orpo": "mindtrain.objectives.preference:ORPO",
    "simpo": "mindtrain.objectives.preference:SimPO",
    "kto": "mindtrain.objectives.kto:KTO",
    "reward": "mindtrain.objectives.reward_model:RewardModelling",
    "grpo": "mindtrain.objectives.grpo:GRPO",
    "ppo": "mindtrain.objectives.ppo:PPO",
}
REINFORCEMENT = ("grpo", "ppo")


@dataclass(frozen=True)
class _FromData:
    name: Literal[(*OBJECTIVES,)] = setting(  # type: ignore[valid-type]
        "pretrain", "from text, conversations, preferences, a teacher, or rewards"
    )
    dpo_beta: float = setting(0.1, "DPO: how strongly the model is held to its reference", above=0)
    teacher: str | None = setting(None, "distill: the model to learn from", path=True)
    distill_temperature: float = setting(2.0, "distill: softens both distributions", above=0)
    teacher_weight: float = setting(
        0.5, "distill: the teacher's share of the loss", at_least=0, at_most=1
    )
    orpo_lambda: float = setting(0.1, "ORPO: the weight of the odds ratio", above=0)
    simpo_beta: float = setting(2.0, "SimPO: scales the mean log-probabilities", above=0)
    simpo_gamma: float = setting(0.5, "SimPO: the margin to aim for", at_least=0)
    kto_beta: float = setting(0.1, "KTO: how strongly the model is held to its reference", above=0)
    desirable_weight: float = setting(1.0, "KTO: of the replies labelled true", at_least=0)
    undesirable_weight: float = setting(1.0, "KTO: of those labelled false", at_least=0)


@dataclass(frozen=True)
class ObjectiveConfig(PolicyConfig, _FromData):
    def __post_init__(self) -> None:
        check_fields(self, "objective")
        for name in ("rewards", "tools"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        for reward in self.rewards:
            parse_reward(reward)


def objective_class(name: str) -> Any:
    return pkgutil.resolve_name(OBJECTIVES[name])


@functools.cache
def objective_factory(config: ObjectiveConfig) -> Callable[[], Any]:
    """Equal configs share a factory, and so the planner's cached traces."""
    return functools.partial(objective_class(config.name).from_config, config)
