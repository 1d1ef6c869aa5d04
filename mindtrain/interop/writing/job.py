"""What is to be exported, and the sample that an export is checked on."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mindtrain.backends.devices import DTYPES
from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import CheckpointError
from mindtrain.model.config import ModelConfig
from mindtrain.tokenizer.base import Tokenizer

SAMPLE = "The 12 ships'  crews sailed in 1492.\n\tx = f(y)\n很久以前，有一座山。龘 🙂"


@dataclass(frozen=True)
class ExportJob:
    source: ModelSource
    tokenizer: Tokenizer
    precision: str | None  # None means the format's usual precision.
    title: str

    @property
    def config(self) -> ModelConfig:
        return self.source.model_config

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision or "fp32"]

    @property
    def is_chat_model(self) -> bool:
        if self.config.is_base or not self.tokenizer.chat_template:
            return False
        # Older checkpoints do not list the end of a turn among their end tokens.
        settings = self.source.manifest.settings if isinstance(self.source, Checkpoint) else None
        return self.chat.is_in_use or bool(settings and settings["objective"]["name"] != "pretrain")

    @cached_property
    def chat(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    @cached_property
    def sample_ids(self) -> Tensor:
        return torch.tensor([self.tokenizer.encode(SAMPLE)[: self.config.max_positions // 2]])

    def check_ids(self, ids: list[int], reader: str) -> None:
        if ids != self.tokenizer.start_ids + self.tokenizer.encode(SAMPLE):
            raise CheckpointError(
                f"{reader} gives other token ids than mindtrain, so the export was not kept."
            )

    @torch.no_grad()
    def check_logits(self, logits: Tensor, reader: str, dtype: torch.dtype) -> str:
        expected = self.source.model()(self.sample_ids)
        error = (logits - expected).abs().max().item()
        limit = max(1e-4, 16 * torch.finfo(dtype).eps) * max(1.0, expected.abs().max().item())
        # Rounded weights can send a token to another expert.
        may_reroute = self.config.use_moe and dtype != torch.float32
        compared_error = (
            (logits - expected).abs().amax(-1).median().item() if may_reroute else error
        )
        if not compared_error <= limit:
            raise CheckpointError(
                f"In {reader}, the export's logits are off by {error:.1e}, so it was not kept."
            )
        return f"{reader} gives the same logits (within {error:.0e})"
