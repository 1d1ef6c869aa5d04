"""The flags of MiniMind's eval_llm.py, for `chat`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mindtrain.cli.command import FromCheckpoint
from mindtrain.config.named_weights import find_weights, tokenizer_for
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.fields import setting


@dataclass(frozen=True)
class MiniMindFlags(FromCheckpoint):
    load_from: str | None = setting(
        None, "MiniMind's: --checkpoint; `model` means --weight full_sft", path=True
    )
    weight: str | None = setting(None, "MiniMind's: the run or .pth file named NAME_WIDTH")
    lora_weight: str | None = setting(None, "MiniMind's: the run that --lora-name NAME made")
    save_dir: str | None = setting(None, "MiniMind's: the folder of those two", path=True)
    hidden_size: int | None = setting(None, "MiniMind's: the WIDTH in their names", at_least=1)
    use_moe: bool | None = setting(None, "MiniMind's: their names end in _moe")
    num_hidden_layers: int | None = setting(None, "MiniMind's: not needed, as the weights show it")
    inference_rope_scaling: bool = setting(False, "MiniMind's: --rope-scaling 4")
    historys: int | None = setting(
        None, "MiniMind's: earlier messages to keep; default: all that fit", at_least=0
    )
    show_speed: bool = setting(False, "MiniMind's: print each answer's tokens per second")

    def in_our_flags(self) -> dict[str, Any]:
        ours: dict[str, Any] = {"rope_scaling": 4.0} if self.inference_rope_scaling else {}
        source = Path(self.load_from or "model")
        is_their_code = source.name == "model" and not (source / "config.json").exists()
        named = self.checkpoint or (None if is_their_code else self.load_from)
        name = self.lora_weight or self.weight or ("full_sft" if self.load_from else None)
        unused = ["num_hidden_layers"]
        if named and self.lora_weight:
            raise ConfigError("A LoRA run holds its base. Give --lora_weight or a path, not both.")
        if named:
            unused += ["weight", "save_dir", "hidden_size", "use_moe"]
            ours["checkpoint"] = named
        elif name:
            ours |= self._named_weights(name)
        for flag in unused:
            if getattr(self, flag) is not None:
                say(f"{flag} is not needed: the model is read from its files.")
        return ours

    def _named_weights(self, name: str) -> dict[str, Any]:
        path = find_weights(name, self.save_dir, self.hidden_size, self.use_moe)
        if self.lora_weight and path.is_file():
            raise ConfigError(
                f"{path}: MiniMind's LoRA files are not read. Merge it into its base there, or "
                f"train it here with `fit --lora_name {name}`."
            )
        if self.lora_weight and self.weight:
            say("weight is not needed: a LoRA run holds its base.")
        ours = {"checkpoint": str(path), "tokenizer": self.tokenizer or tokenizer_for(path)}
        return ours | {"raw": True} if "pretrain" in name else ours
