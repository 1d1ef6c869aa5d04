"""The model, objective, data and tokenizer that a config and the Python arguments name.

`prepare` uses this without torch, so whatever needs torch is imported where it is used.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.config import timed, tuned, unused
from mindtrain.config.components import instantiate, optimizer_factory
from mindtrain.config.resolve import load_config
from mindtrain.config.schema import Config
from mindtrain.console import quietly, say
from mindtrain.data.chat.tools import Toolbox
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus, Kind, check_sources
from mindtrain.data.prepared import PreparedData
from mindtrain.data.sources.files import format_examples
from mindtrain.data.sources.iterables import is_spooled, spool
from mindtrain.errors import CheckpointError, ConfigError, DataError, naming_role
from mindtrain.model.config import pad_to_tile
from mindtrain.objectives.base import Objective
from mindtrain.objectives.config import objective_factory
from mindtrain.planning import recipe
from mindtrain.tokenizer.base import CHAT_TOKENS, END_OF_TEXT, Tokenizer
from mindtrain.tokenizer.loading import load_tokenizer
from mindtrain.training.assembly import vocabulary
from mindtrain.training.assembly.dependencies import Dependencies
from mindtrain.training.callbacks.base import Callback

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import Checkpoint, ModelSource
    from mindtrain.model.spec import ModelSpec
    from mindtrain.optim.custom import OptimizerFactory
    from mindtrain.rollouts.collector import Weighted

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


class Inputs:
    """A Python argument wins over the config's `class_path`, and that over the built-in part."""

    def __init__(
        self,
        config: ConfigSource,
        model: ModelSpec | None = None,
        objective: Objective | None = None,
        optimizer: OptimizerFactory | None = None,
        data: Iterable[Any] | None = None,
        callbacks: Iterable[Callback] = (),
    ) -> None:
        self.config = config = load_config(config)
        named = config.components
        if model is not None or named.model:
            from mindtrain.model.spec import ModelSpec

            model = instantiate(named.model, ModelSpec) if model is None and named.model else model
            _checked(model, ModelSpec, "model")
        if objective is None and named.objective:
            objective = instantiate(named.objective, Objective)
        self.users_model, self.users_objective = model, objective
        self.users_optimizer = optimizer or (named.optimizer and optimizer_factory(named.optimizer))
        self._users_data = (
            instantiate(named.data, Iterable) if data is None and named.data else data
        )
        callbacks = [callbacks] if isinstance(callbacks, Callback) else callbacks
        self.callbacks = [instantiate(component, Callback) for component in named.callbacks]
        self.callbacks += [
            _checked(callback, Callback, "each of callbacks") for callback in callbacks
        ]

        # The planner and `verify` each need an objective of their own that has not started yet.
        self.make_objective: Callable[[], Objective] = objective_factory(config.objective)
        if objective is not None:
            unstarted = copy.deepcopy(_checked(objective, Objective, "objective"))
            self.make_objective = partial(copy.deepcopy, unstarted)
            self.config = config.with_default_lr(objective)
        self.objective = self.make_objective() if objective is None else objective
        if config.objective.teacher and "teacher" not in self.objective.extra_models:
            raise ConfigError("--teacher is for distillation. Add --objective distill.")
        if self.objective.rollouts is None:
            unused.refuse_reinforcement_settings(config)
        elif config.model.dropout:
            say("Dropout is off: with it, the model that learns would not be the one that sampled.")
            self.config = self.config.fixing("model", dropout=0.0)
        if model is not None and (self.objective.rollouts or self.objective.has_score_head):
            raise ConfigError(
                f"--objective {config.objective.name} is for the built-in GPT, and not for a model "
                "of your own. Import your weights with --init-from, or use dpo."
            )
        self.dependencies = Dependencies(
            config.checkpoint, timed.run_name_of(config), config.repeated_run
        )
        self.resumed: Checkpoint | None = None  # set by `open_run`, before the properties are read

    def check_data(self) -> None:
        """Writes any iterable to the cache, and finds the mistakes that need no file to be read."""
        if self._users_data is not None:
            path, self._users_data = spool(self._users_data, self.config.data.cache_dir), None
            if self.config.data.paths and not self.config.checkpoint.resume:
                say("The data that Python or data.class_path gives is used, and not data.paths.")
            self.config = self.config.changed("data", paths=(str(path),), weights=())
        config, kind = self.config, self.objective.data_kind
        if kind not in (None, "text") and not config.data.paths:
            what = "labelled replies" if kind == "labelled" else kind
            raise ConfigError(f"The built-in sample has no {what}. Add --data FILE.")
        # A resumed run needs only the checkpoint's copy of its tokenizer.
        try:
            check_sources(
                replace(config.data, tokenizer=None) if config.checkpoint.resume else config.data
            )
        except DataError as error:
            if not config.checkpoint.resume or "data.paths" in config.typed:
                raise
            was_spooled = any(map(is_spooled, config.data.paths))
            cure = "Pass the same data= again" if was_spooled else "If it has moved, give --data"
            raise DataError(f"The resumed run needs its data. {error} {cure}.") from None

    def check_rewards(self) -> None:
        """`plan` and `prepare` can do without one."""
        if self.objective.rollouts and not self.rewards:
            raise ConfigError(
                f"--objective {self.config.objective.name} needs a reward. Add --reward exact or "
                "--reward gsm8k for data with answers, or name your FILE.py:FUNCTION, or a reward "
                "model."
            )

    def configure(self, config: Config) -> None:
        """Takes other settings for the same files. A tokenizer that has been made stays."""
        before, self.config = self.config.data, config
        if config.data != before and "corpus" in vars(self):
            self.corpus = copy.copy(self.corpus)
            self.corpus.config = self._data_config
            if vars(self).pop("data", None):
                with quietly():
                    self.data = self._prepare()

    def fit_vocabulary_to_text(self) -> None:
        """A tuned model's vocabulary is smaller for a small text."""
        config = self.config
        if tuned.follows_rules(config) and "model.vocab_size" not in config.given:
            size = config.model.vocab_size
            text = self.corpus.text_bytes(self.kind, size * recipe.BYTES_PER_VOCABULARY_ENTRY)
            size = min(size, recipe.largest_vocabulary(text))
            self.config = config.changed("model", vocab_size=size)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self._data_config)

    @cached_property
    def data(self) -> PreparedData:
        return self._prepare()

    def _prepare(self) -> PreparedData:
        tools = self.toolbox.schemas if self.toolbox else ()
        reads_ends = self.objective.has_score_head and self.kind == "pairs"
        return self.corpus.prepare(self.tokenizer, self.kind, tools=tools, reads_ends=reads_ends)

    @cached_property
    def toolbox(self) -> Toolbox | None:
        config = self.objective.rollouts
        return Toolbox(config.tools, config.call_timeout) if config and config.tools else None

    @cached_property
    def rewards(self) -> dict[str, Weighted]:
        from mindtrain.rollouts.collector import open_rewards

        config, locate = self.objective.rollouts, partial(self.dependencies.locate, "reward")
        return open_rewards(config, locate) if config else {}

    @property
    def other_models(self) -> list[tuple[str, str]]:
        """The role and the name of each that a resume will need."""
        rewards = [("reward", reward.name) for reward, _ in self.rewards.values() if reward.size]
        return [*((role, source.name) for role, source in self.extra_models.items()), *rewards]

    @property
    def _data_config(self) -> DataConfig:
        data, model = self.config.data, self.users_model
        if self.objective.rollouts:  # A prompt must leave a position for its answer.
            return replace(
                data, max_seq_len=min(data.max_seq_len, self.config.model.max_positions - 1)
            )
        return replace(data, packing=False) if model and not model.packing else data

    @cached_property
    def kind(self) -> Kind:
        if self.objective.data_kind:
            return self.objective.data_kind
        return "conversations" if self.corpus.holds_conversations() else "text"

    @cached_property
    def source(self) -> ModelSource | None:
        """Where the first weights come from, unless they are new. It has a row for each token."""
        stored, data = self._stored_model, self.config.data
        if (
            not stored
            or self.resumed
            or not (data.special_tokens or data.chat_template or data.tokenizer)
        ):
            return stored
        if (known := self._known_tokens) == self.tokenizer.vocab_size:
            return stored
        if self.users_model:
            raise ConfigError(
                f"{stored.name} is a model of your own, whose embeddings mindtrain cannot resize. "
                "Leave out the new tokens, or train with them from the start."
            )
        from mindtrain.checkpoint.growing import GrownModel

        return GrownModel(stored, known, self.tokenizer)

    @cached_property
    def _stored_model(self) -> ModelSource | None:
        init_from = self.config.checkpoint.init_from
        source = self.resumed or (_open_model(init_from) if init_from else None)
        if source and self.users_model:
            source.use_spec(self.users_model)
        elif source:
            source.require_spec()
        return source

    @cached_property
    def extra_models(self) -> dict[str, ModelSource]:
        sources = {}
        for role, name in self.objective.extra_models.items():
            with naming_role(
                role, "--teacher" if self.config.objective.teacher else "extra_models"
            ):
                place = self.dependencies.locate(role, os.fspath(name))
                sources[role] = source = _open_model(place)
            if place != os.fspath(name):
                source.name = name
            if self.config.data.max_seq_len > (limit := source.spec.max_positions):
                raise ConfigError(
                    f"The {role} takes {limit:,} tokens. Lower --max-seq-len to that."
                )
        return sources

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """For conversations it carries their chat template, and so does each checkpoint."""
        data = self.config.data
        tokenizer = vocabulary.customised(self._base_tokenizer, data.special_tokens, self._template)
        for role, source in self.extra_models.items():
            if not _tokenizer_of(source, data.tokenizer).has_tokens_of(tokenizer):
                raise ConfigError(
                    f"The {role} {source.name} has another tokenizer, so its ids mean other "
                    f"things. Choose a {role} with the student's, or leave out --init-from, "
                    f"--tokenizer and any new tokens to take the {role}'s."
                )
        return vocabulary.for_kind(tokenizer, self.kind, self.corpus, self._stored_model)

    @cached_property
    def _base_tokenizer(self) -> Tokenizer:
        given, saved = self.config.data.tokenizer, self._saved_data
        if self.resumed:  # it has its own copy of a file that has since gone, or of a hub's
            is_gone = given == saved["tokenizer"] and not Path(given or "").exists()
            was_changed = saved.get("special_tokens") or saved.get("chat_template")
            given = None if is_gone or was_changed else given
        extra = None if given else next(iter(self.extra_models.values()), None)
        if self._extended_tokenizer:
            return self._extended_tokenizer
        if owner := self._stored_model or extra:
            return owner.tokenizer(given)
        named = {
            *self.config.data.special_tokens,
            *(self._template.tokens if self._template else ()),
        }
        room = len(named - {END_OF_TEXT, *CHAT_TOKENS})
        return self.corpus.tokenizer(self.config.model.vocab_size - room, self.kind)

    @cached_property
    def _template(self) -> vocabulary.NamedTemplate | None:
        name = self.config.data.chat_template
        # A resumed run's tokenizer has its template, whose file may be gone.
        is_new = name and name != self._saved_data.get("chat_template")
        return vocabulary.read_template(name) if name and is_new else None

    @cached_property
    def _models_tokenizer(self) -> Tokenizer | None:
        with suppress(CheckpointError, DataError):  # a bare weights file has none
            return self._stored_model.tokenizer() if self._stored_model else None
        return None

    @cached_property
    def _extended_tokenizer(self) -> Tokenizer | None:
        """The given one, if it is the model's own with more tokens than the model has learned."""
        given, stored = self.config.data.tokenizer, self._stored_model
        if not (given and stored) or self.resumed:
            return None
        with suppress(CheckpointError):
            stored.tokenizer(given)
            return None
        own, longer = self._models_tokenizer, load_tokenizer(given)
        return longer.with_ids_of(own) if own and longer.extends(own) else None

    @property
    def _known_tokens(self) -> int:
        own = self._models_tokenizer if self._extended_tokenizer else None
        return (own or self._base_tokenizer).vocab_size

    @property
    def _saved_data(self) -> dict[str, Any]:
        return self.resumed.manifest.settings["data"] if self.resumed else {}

    def completed_config(self) -> Config:
        """Adds the vocabulary that the tokenizer needs, and lasting names for the other models."""
        config = self.config
        if config.objective.teacher:  # a run folder's newest checkpoint can change
            config = config.changed("objective", teacher=self.extra_models["teacher"].name)
        if self.objective.rollouts and config.objective.rewards:
            lasting = (f"{r.name}={w!r}".removesuffix("=1.0") for r, w in self.rewards.values())
            config = config.changed("objective", rewards=tuple(lasting))
        if self.resumed:
            first = self.resumed.manifest.settings["checkpoint"]["init_from"]
            config = config.changed("checkpoint", init_from=first)
        elif self.source:
            config = config.changed("checkpoint", init_from=self.source.name)
        return self._with_trained_tokens(self.with_vocabulary(config))

    def with_vocabulary(self, config: Config) -> Config:
        data, source, stored = config.data, self.source, self._stored_model
        if not (source or self.extra_models or data.tokenizer):
            return config  # the tokenizer will be trained to the model's size, after all checks
        needed, size = self.tokenizer.vocab_size, config.model.vocab_size
        if source and stored:
            if size == stored.model_config.vocab_size:  # `check_start` judges any other
                size = source.model_config.vocab_size
        elif self.users_model:  # theirs may be pretrained
            size = needed
        elif not needed <= size <= pad_to_tile(needed):
            size = pad_to_tile(needed)
        if size != config.model.vocab_size:
            say(f"The tokenizer has {needed:,} tokens: the model's vocabulary is {size:,}.")
        return config.changed("model", vocab_size=size)

    def _with_trained_tokens(self, config: Config) -> Config:
        lora = config.model.lora
        if self.resumed or self.users_model or not (self.source and lora.is_enabled):
            return config
        base, tokenizer = self._models_tokenizer or self._base_tokenizer, self.tokenizer
        found = {*range(base.vocab_size, tokenizer.vocab_size)}  # these are of no use untrained
        if lora.lora_train_tokens:
            found |= vocabulary.unlearned_tokens(
                base,
                tokenizer,
                config.data.special_tokens,
                self.kind != "text" and bool(tokenizer.chat_template),
                config.model.is_base,
            )
        ids = tuple(sorted({*found, *(lora.lora_token_ids if lora.lora_train_tokens else ())}))
        if ids:
            names = format_examples(list(map(self.tokenizer.spelling, ids)))
            say(f"LoRA also trains the embeddings of {names}, which the base may not have learned.")
        return config.changed("model", lora_token_ids=ids)


def _checked(value: Any, base: type, argument: str) -> Any:
    if not isinstance(value, base):
        raise ConfigError(f"{argument} must be a mindtrain.{base.__name__}, not {value!r:.80}.")
    return value


def _open_model(name: str) -> ModelSource:
    from mindtrain.interop.sources import open_source

    return open_source(os.fspath(name))


def _tokenizer_of(source: ModelSource, given: str | None) -> Tokenizer:
    try:
        return source.tokenizer()
    except CheckpointError:  # a bare weights file has none
        if given is None:
            raise
        return source.tokenizer(given)
