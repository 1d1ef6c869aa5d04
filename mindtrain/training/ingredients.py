"""The models, tokenizer and kind of data that a config names."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from mindtrain.config.schema import Config
from mindtrain.console import say
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.prepare import Corpus, Kind
from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.model.config import pad_to_tile
from mindtrain.tokenizer.base import Tokenizer

if TYPE_CHECKING:  # `prepare` runs without torch, unless it has a model to open
    from mindtrain.checkpoint.reading import Checkpoint
    from mindtrain.checkpoint.source import ModelSource

_KINDS: dict[str, Kind] = {"pretrain": "text", "sft": "conversations", "dpo": "pairs"}


@dataclass(frozen=True)
class Ingredients:
    config: Config
    resumed: "Checkpoint | None" = None
    needs_data: bool = True

    def __post_init__(self) -> None:
        if (
            self.config.objective.name in ("sft", "dpo")
            and self.needs_data
            and not self.config.data.paths
        ):
            raise ConfigError(
                f"--objective {self.config.objective.name} has no sample. Add --data FILE."
            )

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.config.data)

    @cached_property
    def source(self) -> "ModelSource | None":
        """Of the first weights."""
        return self.resumed or _open(self.config.checkpoint.init_from)

    @cached_property
    def teacher(self) -> "ModelSource | None":
        teacher, length = _open(self.config.objective.teacher), self.config.data.max_seq_len
        if teacher and length > (limit := teacher.model_config.max_positions):
            raise ConfigError(f"The teacher takes {limit:,} tokens. Lower --max-seq-len to that.")
        return teacher

    @cached_property
    def kind(self) -> Kind:
        """A teacher can teach on either text or conversations."""
        data, objective = self.config.data, self.config.objective.name
        if not self.needs_data and any("://" in path for path in data.paths):
            return _KINDS.get(objective, "conversations")  # the dearer, without a download
        return _KINDS.get(objective) or (
            "conversations" if self.corpus.holds_conversations() else "text"
        )

    @property
    def brings_tokenizer(self) -> bool:
        return bool(self.source or self.teacher or self.config.data.tokenizer)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """For conversations it carries their template, and so does each checkpoint."""
        config, given = self.config, self.config.data.tokenizer
        if self.resumed:  # it has its own copy of a file that has since gone, or of a hub's
            is_own = given == self.resumed.manifest.settings["data"]["tokenizer"]
            given = None if is_own and not Path(given or "").exists() else given
        if owner := self.source or (None if given else self.teacher):
            tokenizer = owner.tokenizer(given)
        else:
            tokenizer = self.corpus.tokenizer(config.model.vocab_size, self.kind)
        if self.teacher and not _teachers_tokenizer(self.teacher, config).has_tokens_of(tokenizer):
            raise ConfigError(
                f"The teacher {self.teacher.name} has another tokenizer, so its ids mean other "
                "things. Choose a teacher with the student's, or leave out --init-from and "
                "--tokenizer to take the teacher's."
            )
        if self.kind == "text" or tokenizer.chat_template:
            return tokenizer
        return tokenizer.with_chat_template(ChatTemplate(tokenizer).source)

    def fitted_config(self) -> Config:
        """With the vocabulary that its tokenizer needs, and the models named for good."""
        config = self.config
        if self.teacher:  # a run folder's newest checkpoint can change
            config = config.changed("objective", teacher=self.teacher.name)
        if self.resumed:
            first = self.resumed.manifest.settings["checkpoint"]["init_from"]
            config = config.changed("checkpoint", init_from=first)
        elif self.source:
            config = config.changed("checkpoint", init_from=self.source.name)
        if not self.brings_tokenizer:
            return config
        needed = self.tokenizer.vocab_size
        if self.source or needed <= config.model.vocab_size <= pad_to_tile(needed):
            return config
        size = pad_to_tile(needed)
        say(f"The tokenizer has {needed:,} tokens: the model's vocabulary is {size:,}.")
        return config.changed("model", vocab_size=size)


def _open(name: str | None) -> "ModelSource | None":
    if name is None:
        return None
    from mindtrain.interop.sources import open_source

    return open_source(name)


def _teachers_tokenizer(teacher: "ModelSource", config: Config) -> Tokenizer:
    try:
        return teacher.tokenizer()
    except CheckpointError:  # a bare weights file
        if config.data.tokenizer is None:
            raise
        return teacher.tokenizer(config.data.tokenizer)
