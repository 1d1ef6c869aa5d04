"""From prompts to rewarded samples, with the work divided among all ranks."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import NamedTuple

from mindtrain.backends.watchdog import keeping_up
from mindtrain.backends.world import World
from mindtrain.data.chat.tools import Toolbox
from mindtrain.data.prepared import PreparedData
from mindtrain.errors import RewardError, naming_role
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.replies import ChatFormat
from mindtrain.objectives.episodes import Episode, in_groups
from mindtrain.objectives.policy_config import VERIFIERS, PolicyConfig, parse_reward
from mindtrain.rollouts.reward_models import open_reward_model
from mindtrain.rollouts.rewards import (
    Failure,
    Group,
    Reward,
    RewardFunction,
    Scores,
    Verifier,
    refuse_unless_finite,
)
from mindtrain.rollouts.sampler import Sampler
from mindtrain.rollouts.turns import Play, Player
from mindtrain.seeds import derive_seed
from mindtrain.user_code import split_name


class Weighted(NamedTuple):
    reward: Reward
    weight: float


def open_rewards(config: PolicyConfig, locate: Callable[[str], str] = str) -> dict[str, Weighted]:
    """Returns them by their labels. No model is loaded yet. `locate` says where one is kept."""
    rewards: dict[str, Weighted] = {}
    for name, weight in map(parse_reward, config.rewards):
        reward: Reward
        if name in VERIFIERS:
            reward = Verifier(name)
        elif split_name(name):
            reward = RewardFunction(name, config.call_timeout)
        else:
            with naming_role("reward model", "--reward"):
                reward = open_reward_model(place := locate(name))
            reward.name = reward.name if place == name else name
        label = f"{reward.label}_{len(rewards) + 1}" if reward.label in rewards else reward.label
        rewards[label] = Weighted(reward, weight)
    return rewards


class Collector:
    """Its methods are collective."""

    def __init__(
        self,
        config: PolicyConfig,
        rewards: dict[str, Weighted],
        toolbox: Toolbox | None,
        sampler: Sampler,
        data: PreparedData,
        world: World,
        seed: int,
        total_steps: Callable[[], int],
    ) -> None:
        self._config, self._rewards, self._sampler = config, rewards, sampler
        self._data, self._world, self._seed, self._total_steps = data, world, seed, total_steps
        self._player = Player(ChatFormat(sampler.tokenizer), toolbox, config.max_turns)
        # A run sets these, so that a signal need not wait for long samples. The first asks only
        # this rank. The second is collective, and raises if any has stopped.
        self.should_stop: Callable[[], bool] = lambda: False
        self.raise_if_stopped: Callable[[], None] = lambda: None

    def collect(self, prompts: Sequence[int], step: int) -> list[Episode]:
        config = self._config
        sampling = SamplingConfig(config.max_new_tokens, config.temperature, top_p=config.top_p)
        return self._run(prompts, config.group_size or 1, sampling, step, ("step", step))

    def held_out(self, prompts: Sequence[int], step: int) -> list[Episode]:
        """One sample each. Every evaluation draws the same numbers, so that they differ less."""
        config = self._config
        sampling = SamplingConfig(
            config.max_new_tokens, config.eval_temperature, top_p=config.top_p
        )
        return self._run(prompts, 1, sampling, step + 1, ("held out",))

    @keeping_up(False)  # Samples differ in length, and rewards have their own time limit.
    def _run(
        self,
        prompts: Sequence[int],
        size: int,
        sampling: SamplingConfig,
        step: int,
        purpose: tuple[str | int, ...],
    ) -> list[Episode]:
        world, notes = self._world, list(map(self._data.note, prompts))
        # The place tells apart two turns of one prompt in a step that is larger than the data.
        seeds = [derive_seed(self._seed, *purpose, *both) for both in enumerate(prompts)]
        samples = list(itertools.product(range(len(prompts)), range(size)))
        share = math.ceil(len(samples) / world.size)
        plays = [
            Play(self._begun(prompts[place]), notes[place], derive_seed(seeds[place], index))
            for place, index in samples[world.rank * share :][:share]
        ]
        with self._sampler.engine() as engine:
            self._player.play(engine, plays, sampling, self.should_stop)
        self.raise_if_stopped()
        episodes = list(itertools.chain(*world.gather([play.episode for play in plays])))
        state = SimpleNamespace(global_step=step - 1, max_steps=self._total_steps())
        parts = zip(notes, in_groups(episodes, size), seeds, strict=True)
        self._reward([Group(note, own, state, seed) for note, own, seed in parts])
        return episodes

    def _begun(self, number: int) -> Episode:
        tokens = self._data.inputs(number)
        return Episode(number, tokens, len(tokens))

    def _reward(self, groups: list[Group]) -> None:
        world, own = self._world, list[dict[str, Scores] | str]()
        for group in groups[world.rank :: world.size]:
            if self.should_stop():
                break
            own.append(self._scores(group))
            if isinstance(own[-1], str):
                break
        self.raise_if_stopped()
        shares = world.gather(own)
        for index, group in enumerate(groups):
            if isinstance(parts := shares[index % world.size][index // world.size], str):
                raise RewardError(parts)
            for row, episode in enumerate(group.episodes):
                episode.parts = {label: scores[row] for label, scores in parts.items()}
                weighted = (self._rewards[k].weight * (v or 0.0) for k, v in episode.parts.items())
                episode.reward = math.fsum(weighted)

    def _scores(self, group: Group) -> dict[str, Scores] | str:
        """Returns each reward's, or what has gone wrong, which all ranks must learn of."""
        found = {}
        for label, (reward, _) in self._rewards.items():
            try:
                found[label] = refuse_unless_finite(reward.score(group), group)
            except Failure as failure:
                prompt = group.note["messages"][-1]["content"]
                return (
                    f"The reward {reward.name} {failure}\n"
                    f"The prompt was {prompt!r:.300}, from {group.note['place']}."
                )
        return found
