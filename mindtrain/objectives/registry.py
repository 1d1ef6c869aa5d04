"""From a config to its objective."""

from mindtrain.model.config import ModelConfig
from mindtrain.objectives.config import ObjectiveConfig
from mindtrain.objectives.contract import Objective
from mindtrain.objectives.distillation import Distillation, Teacher
from mindtrain.objectives.language import LanguageModelling
from mindtrain.objectives.preference import Preference


def make_objective(
    config: ObjectiveConfig, model: ModelConfig, teacher: Teacher | None = None
) -> Objective:
    if config.name == "distill":
        assert teacher
        return Distillation(model, config, teacher)
    return Preference(model, config.dpo_beta) if config.name == "dpo" else LanguageModelling(model)
