"""The model, objective, data and tokenizer that a config and the Python arguments name.

`prepare` uses this without torch, so whatever needs torch is imported where it is used.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.config.components import instantiate, optimizer_factory
from mindtrain.config.resolve import load_config
from mindtrain.config.schema import Config
from mindtrain.console import say
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.prepare import Corpus, Kind, check_sources
from mindtrain.data.sources.iterables import spool
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.model.config import pad_to_tile
from mindtrain.objectives.base import Objective
from mindtrain.objectives.config import objective_factory
from mindtrain.tokenizer.base import Tokenizer
from mindtrain.training.callbacks.base import Callback

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import Checkpoint, ModelSource
    from mindtrain.model.spec import ModelSpec
    from mindtrain.optim.custom import OptimizerFactory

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
        self.resumed: Checkpoint | None = None  # set by `open_run`, before the properties are read

    def check_data(self) -> None:
        """Writes any iterable to the cache, and finds the mistakes that need no file to be read."""
        if self._users_data is not None:
            path, self._users_data = spool(self._users_data, self.config.data.cache_dir), None
            if self.config.data.paths and not self.config.checkpoint.resume:
                say("The data that Python or data.class_path gives is used, and not data.paths.")
            self.config = self.config.changed("data", paths=(str(path),), weights=())
        config, kind = self.config, self.objective.data_kind
        if kind in ("conversations", "pairs") and not config.data.paths:
            raise ConfigError(f"The built-in sample has no {kind}. Add --data FILE.")
        # A resumed run needs only the checkpoint's copy of its tokenizer.
        check_sources(
            replace(config.data, tokenizer=None) if config.checkpoint.resume else config.data
        )

    @cached_property
    def corpus(self) -> Corpus:
        data, model = self.config.data, self.users_model
        if model and not model.packing:
            data = replace(data, packing=False)
        return Corpus(data)

    @cached_property
    def kind(self) -> Kind:
        if self.objective.data_kind:
            return self.objective.data_kind
        return "conversations" if self.corpus.holds_conversations() else "text"

    @cached_property
    def source(self) -> ModelSource | None:
        """Where the first weights come from, unless they are new."""
        init_from = self.config.checkpoint.init_from
        source = self.resumed or (_open_model(init_from) if init_from else None)
        if source and self.users_model:
            source.use_spec(self.users_model)
        elif source:
            source.require_spec()
        return source

    @cached_property
    def extra_models(self) -> dict[str, ModelSource]:
        sources = {role: _open_model(name) for role, name in self.objective.extra_models.items()}
        for role, source in sources.items():
            if self.config.data.max_seq_len > (limit := source.spec.max_positions):
                raise ConfigError(
                    f"The {role} takes {limit:,} tokens. Lower --max-seq-len to that."
                )
        return sources

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """For conversations it carries their chat template, and so does each checkpoint."""
        given = self.config.data.tokenizer
        if self.resumed:  # it has its own copy of a file that has since gone, or of a hub's
            is_own = given == self.resumed.manifest.settings["data"]["tokenizer"]
            given = None if is_own and not Path(given or "").exists() else given
        if owner := self.source or (
            None if given else next(iter(self.extra_models.values()), None)
        ):
            tokenizer = owner.tokenizer(given)
        else:
            tokenizer = self.corpus.tokenizer(self.config.model.vocab_size, self.kind)
        for role, source in self.extra_models.items():
            if not _tokenizer_of(source, self.config.data.tokenizer).has_tokens_of(tokenizer):
                raise ConfigError(
                    f"The {role} {source.name} has another tokenizer, so its ids mean other "
                    f"things. Choose a {role} with the student's, or leave out --init-from and "
                    f"--tokenizer to take the {role}'s."
                )
        if self.kind == "text" or tokenizer.chat_template:
            return tokenizer
        return tokenizer.with_chat_template(ChatTemplate(tokenizer).source)

    def completed_config(self) -> Config:
        """Adds the vocabulary that the tokenizer needs, and lasting names for the other models."""
        config = self.config
        if config.objective.teacher:  # a run folder's newest checkpoint can change
            config = config.changed("objective", teacher=self.extra_models["teacher"].name)
        if self.resumed:
            first = self.resumed.manifest.settings["checkpoint"]["init_from"]
            config = config.changed("checkpoint", init_from=first)
        elif self.source:
            config = config.changed("checkpoint", init_from=self.source.name)
        if not (self.source or self.extra_models or config.data.tokenizer):
            return config  # the tokenizer will be trained to the model's size, after all checks
        needed = self.tokenizer.vocab_size
        size = needed if self.users_model else pad_to_tile(needed)  # theirs may be pretrained
        if self.source or needed <= config.model.vocab_size <= size:
            return config
        say(f"The tokenizer has {needed:,} tokens: the model's vocabulary is {size:,}.")
        return config.changed("model", vocab_size=size)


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
