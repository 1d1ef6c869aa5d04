"""The rewards that --reward names: verifiers, and the user's functions."""

import copy
import inspect
import math
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from mindtrain.errors import ConfigError, DataError
from mindtrain.generation.replies import THINK
from mindtrain.kernels.choice import Kernels
from mindtrain.model.spec import ModelSpec
from mindtrain.objectives.episodes import Episode
from mindtrain.planning.sampling import RewardSize
from mindtrain.rollouts.verifiers import CHECKS
from mindtrain.user_code import TimedOut, call_within, describe_failure, load_functions, split_name

KernelsFor = Callable[[ModelSpec], Kernels]
Scores = list[float | None]


class Group(NamedTuple):
    """The samples of one prompt."""

    note: dict[str, Any]
    episodes: Sequence[Episode]
    state: SimpleNamespace  # as TRL's `trainer_state`
    seed: int


class Failure(Exception):
    """Its text says what the reward did. The collector adds the prompt."""


class Reward(ABC):
    label: str  # in the metrics
    name: str  # It opens this reward again, from any folder.
    size: RewardSize | None = None

    def load(  # noqa: B027
        self, device: torch.device, dtype: torch.dtype, kernels_for: KernelsFor
    ) -> None:
        pass

    def check(self, note: dict[str, Any]) -> None:  # noqa: B027
        """Raises if it cannot score this prompt. It is asked before the first step."""

    @abstractmethod
    def score(self, group: Group) -> Scores:
        """It always gets a whole group, so that no score depends on the number of ranks."""


class Verifier(Reward):
    def __init__(self, name: str) -> None:
        self.label = self.name = name

    def check(self, note: dict[str, Any]) -> None:
        if note["answer"] is None and self.name != "format":
            raise DataError(
                f"{note['place']}: --reward {self.name} needs an answer, and the record has only "
                f"{', '.join(k for k, v in note['columns'].items() if v is not None) or 'a prompt'}"
                ". Add it, or name it with --columns response=COLUMN."
            )

    def score(self, group: Group) -> Scores:
        texts = ((THINK if one.began_in_reasoning else "") + one.text for one in group.episodes)
        return [CHECKS[self.name](text, group.note["answer"]) for text in texts]


class RewardFunction(Reward):
    """It is called as TRL calls one, with only the arguments that it can take."""

    def __init__(self, name: str, timeout: float) -> None:
        functions, self._timeout = load_functions(name), timeout
        if len(functions) > 1:
            raise ConfigError(f"Say which function is the reward: {name}:{' or '.join(functions)}.")
        [(self.label, self._function)] = functions.items()
        self.name, self._file = name, (split_name(name) or [None])[0]
        self._parameters = inspect.signature(self._function).parameters.values()

    def check(self, note: dict[str, Any]) -> None:
        offered = self._arguments(Group(note, (), SimpleNamespace(), 0))
        for parameter in self._parameters:
            is_single = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            is_needed = is_single and parameter.default is parameter.empty
            if is_needed and parameter.name.lower() not in offered:
                raise ConfigError(
                    f"The reward {self.name} takes `{parameter.name}`, which is no column of "
                    f"{note['place']}. It can take {', '.join(offered)}."
                )

    def score(self, group: Group) -> Scores:
        offered = self._arguments(group)
        # The readers give columns in lower case.
        named = {
            p.name: offered.pop(p.name.lower())
            for p in self._parameters
            if p.name.lower() in offered
        }
        takes_all = any(p.kind is p.VAR_KEYWORD for p in self._parameters)
        try:
            with seeded(group.seed):
                found = call_within(
                    self._timeout, self._function, **named, **offered if takes_all else {}
                )
        except TimedOut:
            raise Failure(f"gave no result within {self._timeout:g} s (--call-timeout).") from None
        except (Exception, SystemExit) as error:
            raise Failure(f"raised {describe_failure(error, self._file)}") from None
        return _as_scores(found, len(group.episodes))

    def _arguments(self, group: Group) -> dict[str, Any]:
        note, episodes = group.note, group.episodes
        is_text = isinstance(note["prompt"], str)
        columns = {key: [value] * len(episodes) for key, value in note["columns"].items()}
        own = {
            "prompts": [note["prompt"]] * len(episodes),
            "completions": [episode.text if is_text else episode.turns for episode in episodes],
            "completion_ids": [episode.tokens[episode.prompt_length :] for episode in episodes],
            "trainer_state": group.state,
        }
        return copy.deepcopy(own | columns | own)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A user's function that draws then gives the same on any rank, and after a resume."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _as_scores(found: Any, count: int) -> Scores:
    found = found.tolist() if hasattr(found, "tolist") else found
    if not isinstance(found, list | tuple):
        raise Failure(f"returned {found!r:.60}, and no list with a number for each completion.")
    if len(found) != count:
        raise Failure(f"returned {len(found)} number(s) for {count} completion(s).")
    try:
        return [None if value is None else float(value) for value in found]
    except (TypeError, ValueError, OverflowError):
        raise Failure(f"returned {found!r:.80}, which are not all numbers.") from None


def refuse_unless_finite(scores: Scores, group: Group) -> Scores:
    for score, episode in zip(scores, group.episodes, strict=True):
        if score is not None and not math.isfinite(score):
            raise Failure(f"returned {score} for the completion {episode.text!r:.200}.")
    return scores
