"""What the rules for unused settings need to know of a run's inputs."""

import itertools
from typing import Any

from mindtrain.config import unused
from mindtrain.console import quietly
from mindtrain.training.assembly.inputs import Inputs


def report_unused(inputs: Inputs, command: str, has_files: bool = True, **facts: Any) -> None:
    """`facts` are further fields of the Situation. Without `has_files`, no data is read."""
    config = inputs.config
    parts = inputs.users_model, inputs.users_objective, inputs.users_optimizer
    may_differ = "model.vocab_size" in config.named and not config.checkpoint.init_from
    with quietly():
        is_resized = may_differ and inputs.with_vocabulary(config).model != config.model
    situation = unused.Situation(
        command,
        kind=inputs.kind,
        endings=inputs.corpus.endings if has_files else None,
        has_start=bool(inputs.tokenizer.start_ids) if has_files else None,
        own_parts=list(itertools.compress(("model", "objective", "optimizer"), parts)),
        samples=bool(inputs.objective.rollouts),
        is_resumed=bool(inputs.resumed),
        is_resized=is_resized,
        **facts,
    )
    unused.report_unused(config, situation)
