"""Flags that several commands share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from mindtrain.errors import ConfigError
from mindtrain.fields import setting

if TYPE_CHECKING:
    from mindtrain.data.tokenizer import Tokenizer
    from mindtrain.model.gpt import GPT


@dataclass(frozen=True)
class Output:
    json: bool = setting(False, "print the result as one JSON object")


@dataclass(frozen=True)
class FromConfig(Output):
    config: str | None = setting(
        None, "a YAML file, or the name of a shipped one; flags win over it", path=True
    )


@dataclass(frozen=True)
class FromCheckpoint(Output):
    checkpoint: str = setting("", "a run folder, or one of its checkpoints", path=True)
    tokenizer: str | None = setting(None, "default: the checkpoint's own", path=True)
    device: str = setting("auto", "cuda, cuda:N, mps or cpu")

    def load(self) -> "tuple[GPT, Tokenizer, int]":
        """The model, its tokenizer, and the length of the rows that it was trained on."""
        if not self.checkpoint:
            raise ConfigError("Name the model: --checkpoint RUN_FOLDER.")
        from mindtrain.backends.devices import choose_device
        from mindtrain.checkpoint.reading import Checkpoint

        source = Checkpoint.find(self.checkpoint)
        tokenizer = source.tokenizer(self.tokenizer)
        length = source.manifest.settings["data"]["max_seq_len"]
        return source.model(choose_device(self.device)), tokenizer, length
