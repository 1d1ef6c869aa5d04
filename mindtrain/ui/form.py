"""The fields of a new run, and the flags that they stand for."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nicegui import ui

from mindtrain.errors import ConfigError
from mindtrain.model.config import ModelConfig
from mindtrain.model.presets import IMPORTED, PRESETS
from mindtrain.objectives.config import OBJECTIVES, REINFORCEMENT
from mindtrain.objectives.policy_config import parse_reward
from mindtrain.optim.config import OPTIMIZERS
from mindtrain.planning.cards import CARDS
from mindtrain.ui.folders import Folders, as_argument
from mindtrain.ui.language import tr
from mindtrain.ui.widgets import box, card, field
from mindtrain.user_code import split_name

_OBJECTIVES = {
    "pretrain": "Pretrain on text",
    "sft": "Fine-tune on conversations (SFT)",
    "dpo": "Learn from preferences (DPO)",
    "distill": "Distil a teacher",
    "orpo": "Learn from preferences (ORPO)",
    "simpo": "Learn from preferences (SimPO)",
    "kto": "Learn from good and bad replies (KTO)",
    "reward": "Train a reward model",
    "grpo": "Learn from rewards (GRPO)",
    "ppo": "Learn from rewards (PPO)",
}
_VERIFIERS = {
    "exact": "The exact answer",
    "gsm8k": "The right final number",
    "contains": "Contains the answer",
    "format": "Has answer tags",
}
_UNITS = {"train-steps": "steps", "epochs": "epochs", "m": "minutes", "h": "hours"}
# These decide what the rows are.
_DATA_FLAGS = ("data", "objective", "init-from", "teacher", "model", "max-seq-len", "dedup")


class RunForm:
    def __init__(
        self,
        folders: Folders,
        data: dict[str, str],
        models: dict[str, str],
        on_change: Callable[[], Any],
    ) -> None:
        self._folders, self._on_change = folders, on_change
        self._fields: dict[str, Any] = {}  # by flag
        with card(tr("Data")):
            self._add(
                "data",
                ui.select(
                    data, label=tr("Files and folders"), multiple=True, with_input=True, value=[]
                ),
            ).props("use-chips")
            advice = "With none chosen, it trains on the built-in sample."
            absent = (
                "No data was found, so it trains on the built-in sample. Put text files in "
                "{folder}, or start the page with --data-dir."
            )
            ui.label(tr(advice) if data else tr(absent, folder=folders.data[0])).classes("hint")
            self._select(
                "objective",
                "Objective",
                {name: tr(_OBJECTIVES.get(name, name)) for name in OBJECTIVES},
            )
        with card(tr("Rewards")) as self._rewards_card:
            rewards = {name: tr(label) for name, label in _VERIFIERS.items()} | models
            choice = ui.select(rewards, label=tr("Reward"), multiple=True, value=[])
            self._add("reward", choice).props("use-chips")
            advice = "For your own function or tools, copy the command and add their files."
            ui.label(tr(advice)).classes("hint")
            with box("fields"):
                self._number("group-size", "Samples for each prompt", "8")
                self._number("max-new-tokens", "Tokens in a sample", "256")
                self._number("kl-coef", "KL weight", tr("default"))
        with card(tr("Model")), box("fields"):
            self._select("init-from", "Start from", {"": tr("Random weights")} | models)
            presets = {"": tr("The best for the time")} | {
                name: name for name in PRESETS if name != IMPORTED
            }
            self._select("model", "Size", presets).value = ModelConfig.preset
            self._select("teacher", "Teacher", {"": tr("Choose a model")} | models)
            self._number("lora-rank", "LoRA rank", tr("off"))
            self._select(
                "quantize-base",
                "Frozen base",
                {"": tr("Not quantized"), "int8": "int8", "nf4": "nf4"},
            )
        with card(tr("Training")), box("fields"):
            self.name = field(ui.input(tr("Run name"), value=time.strftime("run-%m%d-%H%M%S")))
            with box("pair"):
                self._length = field(ui.number(tr("Length"), value=1, min=0))
                self._unit = field(
                    ui.select(
                        {k: tr(v) for k, v in _UNITS.items()}, label=tr("Unit"), value="epochs"
                    )
                )
            self._select(
                "optimizer",
                "Optimizer",
                {"": tr("default")} | {name: name for name in OPTIMIZERS},
            )
            self._number("lr", "Learning rate", tr("automatic"))
            self._number("max-seq-len", "Tokens in a row", tr("automatic"))
            self._number("batch-size", "Rows at a time", tr("automatic"))
            self._number("grad-accum", "Gradient accumulation", "1")
            self._number("eval-every", "Steps between evaluations", "500")
        with card(tr("Memory and speed")):
            with box("fields"):
                cards = {"": tr("This machine")} | {one.name.split()[-1]: one.name for one in CARDS}
                self.card = field(ui.select(cards, label=tr("Plan for"), value=""))
                self._select(
                    "precision",
                    "Precision",
                    {"": tr("default"), **{p: p for p in ("fp32", "bf16", "fp16")}},
                )
            with box("fields"):
                self._switch("grad-checkpointing", "Recompute activations", "block")
                self._switch("param-dtype", "Weights in bf16", "bf16")
                self._switch("offload", "Optimizer in host memory", "optimizer")
                self._switch("memory-budget", "Choose settings that fit", "auto")
                self._switch("compile", "Compile", "true")
                self._switch("dedup", "Drop duplicates", "true")
        for element in (*self._fields.values(), self.name, self._length, self._unit, self.card):
            element.on_value_change(self._changed)
        self._show_what_applies()

    def flags(self, only_data: bool = False) -> list[str]:
        """Raises if a path leads out of the page's folders."""
        words = []
        for flag, element in self._fields.items():
            value = element.value and getattr(element, "when_on", element.value)
            if not (value and element.visible) or (only_data and flag not in _DATA_FLAGS):
                continue
            values = value if isinstance(value, list) else [value]
            words += [f"--{flag}", *(self._as_value(flag, one) for one in values)]
        if self._length.value and not only_data:
            length, unit = _as_word(self._length.value), self._unit.value
            words += ["--train-for", length + unit] if len(unit) == 1 else [f"--{unit}", length]
        return words

    def _as_value(self, flag: str, value: Any) -> str:
        is_model = flag == "reward" and value not in _VERIFIERS
        if not (is_model or flag in ("data", "init-from", "teacher")):
            return _as_word(value)
        path = self._folders.checked(value)
        if is_model and (path in _VERIFIERS or parse_reward(path)[0] != path or split_name(path)):
            raise ConfigError("That model's name would be read as another reward. Rename it.")
        return path

    def command(self, folder: Path) -> list[str]:
        return ["fit", *self.flags(), "--out-dir", as_argument(folder)]

    def _changed(self, event: Any) -> None:
        if event.sender is self._fields["model"] and not event.value and len(self._unit.value) > 1:
            self._unit.value, self._length.value = "m", 10
        self._show_what_applies()
        self._on_change()

    def _show_what_applies(self) -> None:
        fields = self._fields
        has_start = bool(fields["init-from"].value)
        fields["model"].visible, fields["lora-rank"].visible = not has_start, has_start
        fields["quantize-base"].visible = has_start and bool(fields["lora-rank"].value)
        fields["teacher"].visible = fields["objective"].value == "distill"
        self._rewards_card.visible = fields["objective"].value in REINFORCEMENT
        for flag in ("reward", "group-size", "max-new-tokens", "kl-coef"):
            fields[flag].visible = self._rewards_card.visible

    def _add(self, flag: str, element: Any) -> Any:
        self._fields[flag] = field(element)
        return element

    def _select(self, flag: str, label: str, options: dict[str, str]) -> Any:
        return self._add(flag, ui.select(options, label=tr(label), value=next(iter(options))))

    def _number(self, flag: str, label: str, otherwise: str) -> None:
        self._add(flag, ui.number(tr(label), placeholder=otherwise, min=0))

    def _switch(self, flag: str, label: str, when_on: str) -> None:
        self._fields[flag] = ui.switch(tr(label)).props("dense")
        self._fields[flag].when_on = when_on


def _as_word(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.12g}"
