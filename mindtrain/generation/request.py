"""What the engine is asked, how far it has got with it, and what it reports."""

import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from mindtrain.generation.config import SamplingConfig
from mindtrain.generation.text import Continuation
from mindtrain.seeds import derive_seed
from mindtrain.tokenizer.base import Tokenizer

# "error" means that the model's logits were not finite.
Finish = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    ends: Collection[int] = ()  # They end the text, as the tokenizer's own end tokens do.
    adapter: str | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    markers: Mapping[int, str] = field(default_factory=dict)  # control tokens to show as text
    logprobs: int | None = None  # Each token is scored, beside so many of the likeliest.
    candidates: Sequence[int] = ()  # They are scored too, wherever a new token is.
    score_from: int | None = None  # The prompt's tokens are scored from this index, which is >= 1.
    keeps_draws: bool = False  # for reinforcement learning
    streams: bool = True  # Otherwise the text may come only at the end, which costs less.


class Draw(NamedTuple):
    """A chosen token, in the distribution that its temperature gives."""

    token: int
    logprob: float
    entropy: float


class Score(NamedTuple):
    """Log-probabilities are the model's own, before temperature, penalties and bias."""

    token: int
    logprob: float
    others: dict[int, float]  # the likeliest tokens in order, and then the candidates


class Completion:
    """A request under way."""

    def __init__(self, request: Request, tokenizer: Tokenizer, context: int) -> None:
        sampling, self.request = request.sampling, request
        self.tokens = list(request.prompt) or [tokenizer.eos_id]  # It grows by each new token.
        self.prompt_length = len(self.tokens)
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.draws: list[Draw] = []  # The token that has ended the text is among them.
        self.finish: Finish | None = None
        self.counts: Counter[int] = Counter()  # of the new tokens
        # One draw is taken for each token, so the text depends on no other request.
        self.random = random.Random(None if sampling.seed is None else derive_seed(sampling.seed))
        # These are the scheduler's.
        self.blocks: list[int] = []
        self.block_keys: list[bytes] = []
        self.cached = 0  # So many tokens have their keys and values in those blocks.
        self.reused: int | None = None  # So many of the prompt's were there from the start.
        self._longest = min(context, self.prompt_length + sampling.max_new_tokens)
        self._ends = () if sampling.ignore_eos else {*tokenizer.end_ids, *request.ends}
        self._text = Continuation(
            tokenizer, request.prompt, sampling.stop, request.markers, request.streams
        )

    @property
    def ids(self) -> list[int]:
        """The new tokens, without the one that ended them."""
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        return self._text.text

    @property
    def first_needed(self) -> int:
        """The first position whose hidden state is still wanted, which no cache holds."""
        first = self.request.score_from
        unscored = self.prompt_length if first is None else first + len(self.prompt_scores)
        return (unscored if unscored < self.prompt_length else len(self.tokens)) - 1

    def add(self, token: int, score: Score | None) -> "Update":
        if token in self._ends:
            return self.end("stop")
        self.tokens.append(token)
        self.counts[token] += 1
        self.scores += [score] if score else []
        piece = self._text.add(token)
        if self._text.stopped or len(self.tokens) == self._longest:
            piece += self.end("stop" if self._text.stopped else "length").text
        return Update(self, piece, token, score, self.finish)

    def end(self, finish: Finish) -> "Update":
        self.finish = finish
        return Update(self, self._text.finish(), None, None, finish)


class Update(NamedTuple):
    """What one pass has added to a completion."""

    completion: Completion
    text: str
    token: int | None
    score: Score | None
    finish: Finish | None
