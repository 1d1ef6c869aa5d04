"""LoRA's settings. Their keys are in the model's section, as in `model.lora_rank`."""

from dataclasses import dataclass
from typing import Literal

from mindtrain.errors import ConfigError
from mindtrain.fields import check_fields, setting


@dataclass(frozen=True)
class LoraConfig:
    lora_rank: int = setting(0, "train only adapters of this rank; 0: all weights", at_least=0)
    lora_alpha: float | None = setting(
        None, "adapters are scaled by alpha / rank; default: twice the rank", above=0
    )
    lora_targets: tuple[str, ...] = setting(
        (), "of q, k, v, o, gate, up and down; default: all that the model has"
    )
    lora_train_tokens: bool = setting(
        True, "also train the embeddings of the special tokens that the base has not learned"
    )
    lora_token_ids: tuple[int, ...] = setting((), "the ids of those that it finds, and of any more")
    quantize_base: Literal["none", "nf4", "int8"] = setting(
        "none", "keep LoRA's frozen base, and a teacher, in 4 or 8 bits"
    )

    def __post_init__(self) -> None:
        check_fields(self, "model")
        for name in ("lora_targets", "lora_token_ids"):  # JSON gives lists
            object.__setattr__(self, name, tuple(getattr(self, name)))
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            raise ConfigError("--lora-alpha and --lora-targets need a --lora-rank.")

    @property
    def is_enabled(self) -> bool:
        return self.lora_rank > 0

    @property
    def scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 2.0
