"""Playing samples out on the engine, with the model's tools called between its turns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mindtrain.data.chat.tools import Toolbox
from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.engine import Engine, refuse_if_failed
from mindtrain.generation.replies import ChatFormat
from mindtrain.generation.request import Completion, Request
from mindtrain.objectives.episodes import Episode
from mindtrain.rollouts.rewards import seeded
from mindtrain.seeds import derive_seed


class Play(NamedTuple):
    episode: Episode  # It has only its prompt, and grows.
    note: dict[str, Any]
    seed: int


class Player:
    """What the model wrote stays as its own tokens, and is never encoded again from its text."""

    def __init__(self, chat: ChatFormat, toolbox: Toolbox | None, max_turns: int) -> None:
        self._chat, self._toolbox, self._max_turns = chat, toolbox, max_turns

    def play(
        self,
        engine: Engine,
        plays: Sequence[Play],
        sampling: SamplingConfig,
        should_stop: Callable[[], bool],
    ) -> None:
        def room(episode: Episode) -> int:
            end = min(engine.context, episode.prompt_length + sampling.max_new_tokens)
            return end - len(episode.tokens)

        def submit(play: Play) -> None:
            seed = derive_seed(play.seed, len(play.episode.turns))
            own = replace(sampling, max_new_tokens=room(play.episode), seed=seed)
            tokens, chat = list(play.episode.tokens), self._chat
            request = Request(
                tokens, own, chat.ends, markers=chat.markers, keeps_draws=True, streams=False
            )
            running[engine.submit(request)] = play

        running: dict[Completion, Play] = {}
        for play in plays:
            submit(play)
        while running and not should_stop():
            for completion in [update.completion for update in engine.step() if update.finish]:
                play = running.pop(completion)
                if not (following := self._end_turn(play, completion)):
                    continue
                if len(following) < room(play.episode):
                    play.episode.tokens += following
                    submit(play)
                else:
                    play.episode.is_truncated = True

    def _end_turn(self, play: Play, completion: Completion) -> list[int]:
        """Returns the tokens that lead to the model's next turn, if it has one."""
        refuse_if_failed(completion)
        episode, draws = play.episode, completion.draws
        episode.sampled += range(len(episode.tokens), len(episode.tokens) + len(draws))
        episode.tokens += [draw.token for draw in draws]
        episode.logprobs += [draw.logprob for draw in draws]
        episode.entropy += sum(draw.entropy for draw in draws)
        episode.is_truncated = completion.finish == "length"
        episode.began_in_reasoning = self._chat.opens_reasoning(completion.request.prompt)
        reply: dict[str, Any] = {"role": "assistant", "content": completion.text}
        if self._toolbox and not episode.is_truncated:
            reply = self._chat.message(completion, play.note["tools"])
        episode.turns.append(reply)
        if not (self._toolbox and "tool_calls" in reply):
            return []
        if sum(turn["role"] == "assistant" for turn in episode.turns) == self._max_turns:
            episode.is_truncated = True
            return []
        with seeded(derive_seed(play.seed, "tools", len(episode.turns))):
            episode.turns += (results := list(map(self._toolbox.answer, reply["tool_calls"])))
        return self._chat.template.after_calls(reply, results, play.note["think"])
