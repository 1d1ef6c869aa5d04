"""What reinforcement learning trains on: the model's own answers, with their rewards."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


@dataclass
class Episode:
    """One sample. With tools it has several turns, and their results lie between those."""

    number: int  # of its prompt, in the data
    tokens: list[int]  # the prompt's, and then all that followed
    prompt_length: int
    sampled: list[int] = field(default_factory=list)  # where in `tokens` the model wrote
    logprobs: list[float] = field(default_factory=list)  # the sampler's, of those tokens
    entropy: float = 0.0  # summed over them
    turns: list[dict[str, Any]] = field(default_factory=list)  # as messages
    is_truncated: bool = False
    began_in_reasoning: bool = False  # The template opened <think> for the last turn.
    parts: dict[str, float | None] = field(default_factory=dict)  # None: it does not apply
    reward: float = 0.0  # the parts' weighted sum

    @property
    def text(self) -> str:
        """The model's last turn."""
        return next(t["content"] for t in reversed(self.turns) if t["role"] == "assistant")


class Rollouts(Protocol):
    def collect(self, prompts: Sequence[int], step: int) -> list[Episode]:
        """Returns a group of samples for each prompt in turn. Every rank gets them all."""


def in_groups(items: Sequence[T], size: int) -> list[Sequence[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def is_flat(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in group}) == 1


def summarise(episodes: Sequence[Episode], group_size: int | None = None) -> dict[str, float]:
    """Returns what is logged. Lone samples are taken as one group."""
    mean, tokens = statistics.fmean, sum(len(episode.sampled) for episode in episodes)
    summary = {"reward": mean(episode.reward for episode in episodes)}
    for name in episodes[0].parts:
        if values := [v for episode in episodes if (v := episode.parts[name]) is not None]:
            summary[f"reward/{name}"] = mean(values)
    if group_size:
        groups = in_groups(episodes, group_size if group_size > 1 else len(episodes))
        summary["reward_std"] = mean(_spread([e.reward for e in group]) for group in groups)
        summary["flat_share"] = mean(map(is_flat, groups))
        summary["entropy"] = sum(episode.entropy for episode in episodes) / tokens
    summary["truncated_share"] = mean(episode.is_truncated for episode in episodes)
    summary["completion_length"] = tokens / len(episodes)
    turns = itertools.chain.from_iterable(episode.turns for episode in episodes)
    if calls := sum(turn["role"] == "tool" for turn in turns):
        summary["tool_calls"] = calls / len(episodes)
    return summary


def _spread(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0
