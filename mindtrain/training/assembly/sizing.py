"""Chooses what `--depth` and `--train-for` leave open, from the text and the device's speed."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch

from mindtrain.backends.world import World
from mindtrain.config import timed, tuned
from mindtrain.config.automatic import LENGTH_KEYS
from mindtrain.config.schema import Config
from mindtrain.console import format_count, format_duration, quietly, say
from mindtrain.errors import ConfigError
from mindtrain.model import family
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.planning import recipe
from mindtrain.planning.speed import Timing, launch_work, work_per_token
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.callbacks.pacing import Pace

MEASURED = "measured"  # the source of a speed whose trials take real steps
_MOST_TRIALS = 3
_COSTLY_TRIAL = 0.01  # of the time
_ENDING_SECONDS, _PICTURE_SECONDS = 2.0, 2.0  # The first is for the last save and the exit.
_LEAST_SHARE = 0.25  # of the time, which training gets however long the data has taken
_CHOICES = (
    *("model.preset", "data.max_seq_len", "optim.", *LENGTH_KEYS),
    *("train.batch_size", "train.grad_accum", "train.global_batch"),
)


@dataclass(frozen=True)
class Speed:
    rate: float  # a guess at the work of all devices in a second
    time_a_step: Callable[[Config], Timing] | None  # Without it, the guess stands.
    source: str  # where the time of a step comes from, for the user
    counts_start: bool = True  # whether the time since the command began is gone


def imply_switches(inputs: Inputs, device: torch.device) -> None:
    """A user's model or objective may not compile, or its memory may not be predictable."""
    if device.type == "cuda" and not (inputs.users_model or inputs.users_objective):
        inputs.configure(timed.on_a_card(inputs.config))


def settle(
    inputs: Inputs, world: World, speed: Callable[[], Speed], has_text: bool = True
) -> Pace | None:
    """Completes `inputs.config`. Returns the pace to keep, if the time decides the length.

    This is collective. Without `has_text`, there is taken to be enough of it.
    """
    config, train = inputs.config, inputs.config.train
    is_tuned = tuned.follows_rules(config) and not inputs.users_model
    if not (is_tuned or train.train_for):
        return None
    if inputs.resumed:
        if not config.checkpoint.resume:  # Its launcher has restarted it.
            inputs.configure(tuned.as_chosen(config, inputs.resumed.manifest.settings))
        return None
    if inputs.users_optimizer and "optim.name" not in config.given:  # Muon's rate would not suit.
        inputs.configure(config.fixing("optim", name="adamw"))
    has_length = config.has_given_length
    if train.train_for and has_length and not (is_tuned and config.has_open_depth):
        if not train.rationale:  # Otherwise it has chosen them, in the run that is repeated.
            say("--train-for is not used, because the model and the length of the run are set.")
    elif train.train_for:
        return _Search(inputs, world, speed(), is_tuned, has_text).run()
    if is_tuned:
        tokens = _count_text(inputs, world)[0] if has_text else math.inf
        config = tuned.by_rules(inputs.config, None, tokens, config.backend.row_groups(world.size))
        inputs.configure(config)
        suited = recipe.suited_tokens(config.model)
        if not has_length and suited > recipe.MOST_REPEATS * tokens:
            say(
                f"The text is too little for {config.model.preset}, which is best trained on "
                f"{format_count(suited)} tokens. The run is limited to {recipe.MOST_REPEATS} "
                f"passes over its {format_count(tokens)}. Add text, or lower --depth."
            )
    return None


def _count_text(inputs: Inputs, world: World) -> tuple[float, int]:
    """Returns the tokens of one pass over the training rows, and the held-out ones to score."""
    if not inputs.users_model:
        world.first_rank_first(inputs.fit_vocabulary_to_text)
    data = world.first_rank_first(lambda: inputs.data)
    scored = data.val.tokens * (2 if data.val_by_source else 1)
    limit = (inputs.config.train.eval_rows or len(data.val)) * (1 + len(data.val_by_source))
    return len(data.train) * inputs.config.data.max_seq_len, min(scored, limit * data.val.length)


class _Search:
    def __init__(
        self, inputs: Inputs, world: World, speed: Speed, is_tuned: bool, has_text: bool
    ) -> None:
        self._inputs, self._world, self._speed = inputs, world, speed
        self._asked, self._is_tuned, self._has_text = inputs.config, is_tuned, has_text
        self._rate = min(world.gather(speed.rate))
        self._launch_seconds = 0.0  # for each unit of `launch_work`
        self._timed: list[str] = []  # presets
        self._budget = inputs.config.train.train_for_seconds
        self._text, self._held_out = math.inf, 0
        self._left = self._budget  # as of the latest choice
        self._groups = inputs.config.backend.row_groups(world.size)

    def run(self) -> Pace | None:
        inputs = self._inputs
        if self._is_tuned:  # The vocabulary has to be chosen before the text can be counted.
            inputs.configure(self._choose())
        if self._has_text:
            self._text, self._held_out = _count_text(inputs, self._world)
            if self._is_tuned:
                with quietly():
                    vocabulary = inputs.completed_config().model.vocab_size
                self._asked = self._asked.fixing("model", vocab_size=vocabulary)
                if inputs.kind != "text":  # Conversations were cut to this length.
                    self._asked = self._asked.fixing(
                        "data", max_seq_len=inputs.config.data.max_seq_len
                    )
        config = self._choose_by_trials()
        reasons = list(self._reasons(config))
        say("\n".join(f"{'' if n else 'chosen':<9}{line}" for n, line in enumerate(reasons)))
        inputs.configure(config.changed("train", rationale=" ".join(reasons)))
        if self._asked.has_given_length:
            return None
        return Pace(
            deadline=time.monotonic() + self._training_seconds(config),
            seconds=self._budget,
            most_steps=self._most_tokens / self._step_tokens(config),
            is_timed=bool(self._timed),
        )

    def _choose_by_trials(self) -> Config:
        config, tried = self._choose(), set[tuple[str, int]]()
        while (trial := self._speed.time_a_step) and len(tried) < _MOST_TRIALS:
            # Near the floor, the speed also depends on the batch.
            size = config.model.preset, self._step_tokens(config)
            if size in tried or (not self._launch_seconds and size[0] in self._timed):
                break
            tried.add(size)
            self._timed.append(config.model.preset)
            layers, left = config.model.num_layers, self._left
            self._learn(config, max(self._world.gather(trial(config))))
            config = self._choose()
            # Without a floor, the next depth's speed follows to within a fifth.
            is_known = abs(config.model.num_layers - layers) <= 1 and not self._launch_seconds
            if is_known and left - self._left > _COSTLY_TRIAL * self._budget:
                break
        return config

    def _learn(self, config: Config, timing: Timing) -> None:
        """A step that waits for the host says only that the device is at least this fast."""
        rate = self._step_tokens(config) * self._work(config) / timing.seconds
        self._rate = max(self._rate, rate) if timing.waits_for_host else rate
        floor = timing.seconds if timing.waits_for_host else timing.floor
        self._launch_seconds = floor / launch_work(config.model.num_layers)

    def _floor(self, config: Config) -> float:
        return self._launch_seconds * launch_work(config.model.num_layers)

    @property
    def _most_tokens(self) -> float:
        return (recipe.MOST_REPEATS if self._is_tuned else recipe.EASY_REPEATS) * self._text

    def _step_tokens(self, config: Config) -> int:
        return config.train.rows_per_step(self._groups) * config.data.max_seq_len

    def _work(self, config: Config) -> float:
        users = self._inputs.users_model
        spec = users.configured(config.model.vocab_size) if users else gpt_spec(config.model.gpt)
        return work_per_token(spec, config.data.max_seq_len)

    def _ending_seconds(self, config: Config) -> float:
        # Scoring a token takes a third of the work of training on it.
        scoring = self._held_out / 3 * self._work(config) / self._rate
        return scoring + _ENDING_SECONDS + (_PICTURE_SECONDS if config.tracking.picture else 0)

    def _training_seconds(self, config: Config) -> float:
        return max(self._left - self._ending_seconds(config), _LEAST_SHARE * self._budget)

    def _steps_in_time(self, config: Config) -> float:
        floor = self._floor(config)
        return self._training_seconds(config) / floor if floor else math.inf

    def _tokens_in_time(self, config: Config) -> float:
        tokens = self._training_seconds(config) * self._rate / self._work(config)
        if not tuned.sets_global_batch(config):  # The batch grows until it fills the device.
            return tokens
        return min(tokens, self._steps_in_time(config) * self._step_tokens(config))

    def _choose(self) -> Config:
        asked = self._asked
        gone = time.monotonic() - asked.resolved_at if self._speed.counts_start else 0.0
        self._left = self._budget - max(self._world.gather(gone))
        if not self._is_tuned:
            tokens = min(self._tokens_in_time(asked), self._most_tokens)
            return asked.changed("train", steps=max(1, int(tokens / self._step_tokens(asked))))
        config = self._best_depth() if asked.has_open_depth else asked
        tokens, most_steps = self._tokens_in_time(config), self._steps_in_time(config)
        return tuned.by_rules(config, tokens, self._text, self._groups, most_steps)

    def _depths(self) -> Iterator[Config]:
        """Yields the sizes that the text allows, up to the first that the time starves."""
        for depth in family.DEPTHS:
            with suppress(ConfigError):  # The user's other settings may not suit this depth.
                config = tuned.at_depth(self._asked, depth)
                parameters = config.model.block_parameters
                if depth > 1 and parameters > recipe.MOST_PARAMETERS_PER_TOKEN * self._text:
                    return
                yield config
                if self._tokens_in_time(config) < parameters:
                    return

    def _best_depth(self) -> Config:
        def misfit(config: Config) -> tuple[float, float, float]:
            tokens = self._tokens_in_time(config)
            fixed = tuned.fixed_tokens(config, self._text, self._groups)
            model = config.model
            suited = recipe.best_tokens_per_parameter(model) * model.block_parameters
            # Repeated text is worth less, which a larger model makes up for.
            waste = max(1.0, (fixed or tokens) / (recipe.EASY_REPEATS * self._text))
            return (
                max(1.0, (fixed or 0) / tokens),  # It would not end in time.
                max(1.0, (0 if fixed else tokens) / self._most_tokens),  # It would end early.
                abs(math.log((fixed or tokens) * waste / suited)),
            )

        return min(self._depths(), key=misfit, default=None) or tuned.at_depth(self._asked, 1)

    def _reasons(self, config: Config) -> Iterator[str]:
        train, step_tokens = config.train, self._step_tokens(config)
        tokens = train.steps * step_tokens if train.steps else (train.epochs or 1) * self._text
        step_seconds = max(step_tokens * self._work(config) / self._rate, self._floor(config))
        what = f"{config.model.preset}, " if self._is_tuned else ""
        optimizer = "your optimizer" if self._inputs.users_optimizer else config.optim.name
        length = f"{train.steps:,} steps" if train.steps else f"{train.epochs:g} epochs"
        yield (
            f"For {train.train_for}: {what}{length} of {train.rows_per_step(self._groups)} × "
            f"{config.data.max_seq_len} tokens, {optimizer} at {config.optim.lr:g}."
        )
        source = self._speed.source
        if source == MEASURED and self._timed and config.model.preset != self._timed[-1]:
            source = f"predicted from {self._timed[-1]}"
        if math.isfinite(tokens):
            yield (
                f"A step takes {step_seconds:.3g} s ({source}), so training takes "
                f"{format_duration(tokens / step_tokens * step_seconds)}."
            )
        has_own_batch = tuned.sets_global_batch(self._asked) or self._asked.has_given_length
        if (
            self._floor(config)
            and not has_own_batch
            and step_tokens > 1.5 * recipe.batch_tokens(tokens)
        ):
            yield "The batch is larger than usual, because a smaller one would be no faster here."
        if self._left < 0.5 * self._budget:
            yield f"The start has taken {format_duration(self._budget - self._left)} of that time."
        if self._is_tuned and math.isfinite(tokens):
            best = recipe.best_tokens_per_parameter(config.model)
            yield (
                f"Its {format_count(tokens)} tokens are "
                f"{tokens / config.model.block_parameters:,.1f} for each parameter of the "
                f"blocks. For a given time, about {best:.0f} is best."
            )
        yield from self._remarks_on_text(config, tokens)
        if own := sorted(key for key in self._inputs.config.given if key.startswith(_CHOICES)):
            yield f"Kept as you set them: {', '.join(own)}."

    def _remarks_on_text(self, config: Config, tokens: float) -> Iterator[str]:
        if not self._has_text:
            yield "The text has not been counted. With less than that, fit chooses otherwise."
            return
        passes = f"{tokens / self._text:.2g} passes over {format_count(self._text)} tokens"
        if self._tokens_in_time(config) > self._most_tokens:
            limited = "The size and the repeats are" if config.has_open_depth else "The repeats are"
            yield (
                f"The text is too little for this time. {limited} limited, to {passes}, and the "
                "run ends early. More text would give a better model."
            )
        elif tokens > recipe.EASY_REPEATS * self._text:
            yield f"The text is little for this time: {passes}. More would give a better model."
        else:
            yield f"That is {passes}."
