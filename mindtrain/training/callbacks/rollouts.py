"""Watching reinforcement learning: some samples as text, and whether there is anything to learn."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from mindtrain.console import say
from mindtrain.objectives.episodes import Episode, in_groups, is_flat
from mindtrain.objectives.policy import PolicyGradient
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.training.callbacks.base import Callback, is_due
from mindtrain.training.metrics import LazyRecord

if TYPE_CHECKING:
    from mindtrain.training.trainer import Trainer

_FLAT_STEPS = 10  # It says so again after ten times as many.


class RolloutWatch(Callback):
    takes_lazy_records = True

    def __init__(self, log_sample: Callable[[str, str, int], None], every: int) -> None:
        self._log_sample, self._every = log_sample, every
        self._flat_steps, self._patience = 0, _FLAT_STEPS

    def on_step(self, trainer: Trainer, record: LazyRecord) -> None:
        objective, steps = trainer.objective, trainer.step - trainer.run.start.step
        assert isinstance(objective, PolicyGradient)
        episodes, size = objective.episodes, objective.group_size
        groups = in_groups(episodes, size if size > 1 else len(episodes))
        if steps == 1 or trainer.is_last_step or is_due(trainer.step, self._every):
            self._log(trainer, next((g for g in groups if not is_flat(g)), groups[0])[:size])
        masks = objective.rollouts.mask_truncated
        useful = (g for g in groups if not (masks and all(one.is_truncated for one in g)))
        self._flat_steps = self._flat_steps + 1 if all(map(is_flat, useful)) else 0
        is_whole_run = trainer.is_last_step and self._flat_steps == steps < _FLAT_STEPS
        if self._flat_steps == self._patience or is_whole_run:
            self._patience *= 10
            masked = "were masked as cut off, or " if masks else ""
            say(
                f"Warning: nothing is being learned. In the last {self._flat_steps} step(s), the "
                f"samples of every prompt {masked}had equal "
                "rewards, so none was better than another. " + _why_flat(groups, objective.rollouts)
            )

    def _log(self, trainer: Trainer, group: Sequence[Episode]) -> None:
        """The best and the worst of a group show what the step has taught."""
        ranked = sorted(group, key=lambda episode: -episode.reward)
        prompt = trainer.run.data.note(group[0].number)["messages"][-1]["content"]
        shown = [ranked[0], ranked[-1]][: len(group)]
        self._log_sample(prompt, "\n\n".join(map(_as_text, shown)), trainer.step)


def _as_text(episode: Episode) -> str:
    lines = [f"[reward {episode.reward:.3g}{', cut off' if episode.is_truncated else ''}]"]
    for turn in episode.turns:
        lines.append(("[tool] " if turn["role"] == "tool" else "") + turn["content"])
        calls = (call["function"] for call in turn.get("tool_calls", ()))
        lines += [f"[call] {json.dumps(call, ensure_ascii=False)}" for call in calls]
    return "\n".join(filter(None, lines))


def _why_flat(groups: list[Sequence[Episode]], config: PolicyConfig) -> str:
    episodes = [episode for group in groups for episode in group]
    cut = sum(episode.is_truncated for episode in episodes) / len(episodes)
    parts = [score for episode in episodes for score in episode.parts.values() if score is not None]
    if parts and all(score == 1 for score in parts):
        return "Every sample has the full reward: the task is too easy now. Use harder prompts."
    if cut > 0.5:
        limit = "--max-turns, or " if config.tools else ""
        return (
            f"{cut:.0%} were cut off, at up to {config.max_new_tokens} tokens, and so may have "
            f"lost their answer. Raise {limit}--max-new-tokens, or teach shorter answers by SFT."
        )
    if not any(parts):
        return (
            f"Every reward was 0, as for {episodes[0].text!r:.200}. Either the model never gets "
            "it right, and needs SFT or easier prompts first, or the reward wants another format."
        )
    if all(len({episode.text for episode in group}) == 1 for group in groups):
        return "The model writes the same each time. Raise --temperature, or lower --lr."
    return "The samples differ, and the reward does not tell them apart. Check it on those logged."
