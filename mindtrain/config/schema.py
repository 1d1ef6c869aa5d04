"""The loop's settings, and the config that composes every part's."""

import dataclasses
import functools
import operator
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from jsonargparse import Namespace

from mindtrain.backends.config import BackendConfig
from mindtrain.checkpoint.config import CheckpointConfig, duration_seconds
from mindtrain.checkpoint.folders import SAVED_CONFIG_HEADER
from mindtrain.config import automatic
from mindtrain.config.automatic import DEFAULT_BATCH_SIZE, LENGTH_KEYS, parse_entries
from mindtrain.config.components import Component, Components
from mindtrain.config.parser import SettingsParser
from mindtrain.data.config import DataConfig
from mindtrain.errors import ConfigError
from mindtrain.evaluation.config import parse_task
from mindtrain.fields import check_fields, setting
from mindtrain.model.config import ModelConfig
from mindtrain.model.family import DEPTHS
from mindtrain.objectives.base import Objective
from mindtrain.objectives.config import ObjectiveConfig, objective_class
from mindtrain.optim.config import OptimConfig, pretraining_lr
from mindtrain.planning.config import MemoryConfig
from mindtrain.redaction import redact_address
from mindtrain.tracking.config import TrackingConfig
from mindtrain.transforms.config import LoraConfig

CONFIG_VERSION = 1
# These sections can name a class of the user's, which this field of Components then holds.
COMPONENT_SECTIONS = {
    "model": "model",
    "data": "data",
    "objective": "objective",
    "optim": "optimizer",
}
# These say what to do with a run this time, so they are not saved with it.
_NOT_SAVED = (
    *("checkpoint.out_dir", "checkpoint.resume", "checkpoint.new_paths"),
    *("train.stop_after", "train.time_limit"),
)
_MAX_EARLIER_LENGTHS = 200
_MAX_TRAIN_FOR = 366 * 86400


def parse_lengths(words: Iterable[str]) -> tuple[tuple[int, int], ...]:
    matches = [re.fullmatch(r"([1-9]\d{0,11}):([1-9]\d{0,11})", word) for word in words]
    pairs = tuple((int(match[1]), int(match[2])) for match in matches if match)
    steps = [step for step, length in pairs if step <= length]
    if not len(set(steps)) == len(matches) <= _MAX_EARLIER_LENGTHS or steps != sorted(steps):
        raise ConfigError(
            f"train.earlier_lengths takes up to {_MAX_EARLIER_LENGTHS} of 'STEP:LENGTH', in the "
            "order of their steps. A run writes them itself: to start afresh, leave them out."
        )
    return pairs


@dataclass(frozen=True)
class TrainConfig:
    batch_size: int | None = setting(
        None,
        "rows per device and micro-step; default: 8. A budget may lower it, and auto raise it",
        at_least=1,
    )
    grad_accum: int | None = setting(None, "micro-steps per step; default: 1", at_least=1)
    global_batch: int | None = setting(None, "rows per step, in place of grad_accum", at_least=1)
    steps: int | None = setting(None, "length of the run, in optimizer steps", at_least=1)
    epochs: float | None = setting(None, "length in passes over the data; default: 1", above=0)
    train_for: str | None = setting(
        None,
        "a time such as 90s, 10m or 8h, from which the length is chosen, and unless --model is "
        "given, the depth, batch and rates too",
    )
    rationale: str | None = setting(None, "written by --train-for: what it chose, and why")
    earlier_lengths: tuple[str, ...] = setting(
        (), "written by a run whose length has changed: up to each STEP:LENGTH, it had that one"
    )
    automatic: tuple[str, ...] = setting(
        (),
        "written by a run: the values that it chose, which follow flags given over its config",
        compare=False,
    )
    patience: int | None = setting(
        None, "end after so many evaluations without a lower held-out loss", at_least=1
    )
    stop_after: int | None = setting(
        None, "save and stop after this step, the schedule unchanged", at_least=1
    )
    time_limit: str | None = setting(
        None, "save and stop within this time, such as 90m, 2h or 1:30:00"
    )
    eval_every: int = setting(500, "steps between evaluations; 0: only at the end", at_least=0)
    eval_rows: int | None = setting(None, "held-out rows to use; default: all", at_least=1)
    seed: int = setting(0, "for the initial weights, the data order and dropout")
    tasks: tuple[str, ...] = setting(
        (), "multiple-choice tasks for each evaluation, each as NAME=PATH"
    )
    task_limit: int | None = setting(None, "questions of each task; default: all", at_least=1)

    def __post_init__(self) -> None:
        check_fields(self, "train")
        for task in self.tasks:
            parse_task(task)
        parse_lengths(self.earlier_lengths)
        parse_entries(self.automatic)
        if self.patience and not self.eval_every:
            raise ConfigError("--early-stopping counts evaluations. Add --eval-every STEPS.")
        if self.steps and self.epochs:
            raise ConfigError("Give --train-steps or --epochs, not both.")
        if self.grad_accum and self.global_batch:
            raise ConfigError("Give --grad-accum or --global-batch, not both.")
        if self.time_limit is not None and not self.time_limit_seconds:
            raise ConfigError(
                f"--time-limit takes a time such as 90m, 2h or 1:30:00, not {self.time_limit}."
            )

        if self.train_for is not None and not 1 <= self.train_for_seconds <= _MAX_TRAIN_FOR:
            raise ConfigError(
                "--train-for takes a time from a second to a year, such as 90s, 10m or 8h, not "
                f"{self.train_for:.80}."
            )

    @property
    def train_for_seconds(self) -> float:
        return duration_seconds(self.train_for or "") or 0.0

    def rows_per_step(self, groups: int = 1) -> int:
        """`groups` of devices each have rows of their own."""
        rows = (self.batch_size or DEFAULT_BATCH_SIZE) * (self.grad_accum or 1) * groups
        return self.global_batch or rows

    @property
    def time_limit_seconds(self) -> float | None:
        return duration_seconds(self.time_limit or "")


@dataclass(frozen=True)
class ModelSection(LoraConfig, ModelConfig):
    """The keys under `model`, which belong to two parts: the GPT, and LoRA."""

    def __post_init__(self) -> None:
        LoraConfig.__post_init__(self)
        if self.rope_scaling and self.trained_length and not self.rope_original_length:
            # It is fixed now, because the trained length grows with this run.
            object.__setattr__(self, "rope_original_length", self.trained_length)
            limit = max(self.max_positions, self.stretched_length)
            object.__setattr__(self, "max_positions", limit)
        ModelConfig.__post_init__(self)

    @property
    def gpt(self) -> ModelConfig:
        return ModelConfig(
            **{f.name: getattr(self, f.name) for f in dataclasses.fields(ModelConfig)}
        )

    @property
    def lora(self) -> LoraConfig:
        return LoraConfig(**{f.name: getattr(self, f.name) for f in dataclasses.fields(LoraConfig)})


@dataclass(frozen=True)
class Config:
    model: ModelSection = field(default_factory=ModelSection)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    components: Components = field(default_factory=Components)
    has_default_lr: bool = field(default=False, compare=False)
    # The keys that the user has set. The tuned family's rules may decide the others.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    turned_off: frozenset[str] = field(default=frozenset(), compare=False)  # They were given null.
    # Of the given keys, these come from a shipped config or from an earlier run's own choice.
    suggested: frozenset[str] = field(default=frozenset(), compare=False)
    typed: frozenset[str] = field(default=frozenset(), compare=False)  # this command's flags
    # The flags, and the keys that the user's file changes. One without effect is named.
    named: frozenset[str] = field(default=frozenset(), compare=False)
    repeated_run: Path | None = field(default=None, compare=False)  # whose config.yaml this is
    resolved_at: float = field(default_factory=lambda: time.monotonic(), compare=False)

    def __post_init__(self) -> None:
        if self.data.max_seq_len > self.model.max_positions:
            model = self.model
            can_stretch = model.positions == "rope" and not model.rope_scaling
            stretch = " --model.rope_scaling 4 stretches a trained model fourfold, by YaRN."
            raise ConfigError(
                f"--max-seq-len {self.data.max_seq_len} is past this model's "
                f"{model.max_positions} positions. Lower it, or raise --model.max_positions."
                + (stretch if can_stretch and model.trained_length else "")
            )

    def changed(self, section: str, **values: Any) -> "Config":
        part = dataclasses.replace(getattr(self, section), **values)
        return dataclasses.replace(self, **{section: part})

    def fixing(self, section: str, **values: Any) -> "Config":
        """Changes settings as if the user had given them."""
        given = self.given | {f"{section}.{name}" for name in values}
        return dataclasses.replace(self.changed(section, **values), given=given)

    def value_of(self, key: str) -> Any:
        return operator.attrgetter(key)(self)

    def is_open(self, *keys: str) -> bool:
        """Whether the user has left all of them to mindtrain."""
        return all(key in self.suggested or key not in self.given | self.turned_off for key in keys)

    def suited(self, settings: dict[str, Any]) -> "Config":
        """Changes settings for too little data, and notes what they had been."""
        config, entries = self, parse_entries(self.train.automatic)
        for key, value in settings.items():
            section, _, name = key.partition(".")
            entries[key] = automatic.entry_of(value, earlier=self.value_of(key))
            config = config.changed(section, **{name: value})
        return config.changed("train", automatic=automatic.format_entries(entries))

    @property
    def has_open_depth(self) -> bool:
        return bool(self.train.train_for) and "model.preset" not in self.given

    @property
    def has_chosen_epochs(self) -> bool:
        """Whether they were raised because the data is little."""
        entry = parse_entries(self.train.automatic).get("train.epochs")
        return bool(entry and entry.earlier)

    @property
    def has_given_length(self) -> bool:
        return not self.given.isdisjoint(LENGTH_KEYS)

    def with_default_lr(self, own: Objective | None = None) -> "Config":
        """When fine-tuning, the default rate is the objective's. `own` is a user's objective."""
        has_lora = self.model.lora.is_enabled
        if not (self.has_default_lr and (has_lora or self.checkpoint.init_from)):
            return self
        objective = own or objective_class(self.objective.name)
        lr = objective.default_lr(has_lora, 12 * self.model.num_layers * self.model.hidden_size**2)
        lr = lr or (objective.lora_lr if has_lora else objective.fine_tuning_lr)
        return self.changed("optim", lr=max(lr, self.optim.min_lr or 0))

    def usual_lr(self, own: Objective | None = None) -> float:
        """The rate that it would have without --lr."""
        lr = pretraining_lr(self.optim.name, self.model.hidden_size)
        plain = dataclasses.replace(self.changed("optim", lr=lr, min_lr=None), has_default_lr=True)
        return plain.with_default_lr(own).optim.lr

    def saved_settings(self, omit: tuple[str, ...] = _NOT_SAVED) -> dict[str, dict[str, Any]]:
        """Returns the settings by section, in JSON's types.

        The components are left out, so that a checkpoint never names code for us to import.
        """
        config = self.changed("train", automatic=self._automatic_values(omit))
        return {
            section: {
                name: _redacted(value)
                for name, value in dataclasses.asdict(getattr(config, section)).items()
                if f"{section}.{name}" not in omit
            }
            for section in SECTIONS
        }

    def _automatic_values(self, omit: tuple[str, ...]) -> tuple[str, ...]:
        entries = parse_entries(self.train.automatic)
        is_tuned = automatic.is_tuned(self.model.preset, self.checkpoint.init_from)
        for key in automatic.derivable_keys(is_tuned):
            value, earlier = self.value_of(key), entries[key].earlier if key in entries else None
            if key in omit or value is None or (key == "train.steps" and self.train.train_for):
                entries.pop(key, None)
            elif key in entries or (self.is_open(key) and value is not False):
                entries[key] = automatic.entry_of(value)._replace(earlier=earlier)
        return automatic.format_entries(entries)

    def saved_init_args(self) -> dict[str, dict[str, Any]]:
        """Returns the arguments of the recipe's classes, by section. Data has its fingerprint."""
        named = {s: getattr(self.components, part) for s, part in COMPONENT_SECTIONS.items()}
        return {s: _redacted(c.init_args) for s, c in named.items() if c and s != "data"}

    def dump(self, format: str = "utf8_yaml", omit: tuple[str, ...] = ()) -> str:
        """Returns a config file that gives this config, with secrets redacted."""
        components = _redacted(dataclasses.asdict(self.components))
        sections = self.saved_settings(omit)
        for section, name in COMPONENT_SECTIONS.items():
            sections[section] = (components[name] or {}) | sections[section]
        content = Namespace({"version": CONFIG_VERSION} | flatten(sections))
        if components["callbacks"]:
            content["callbacks"] = components["callbacks"]
        # The third argument keeps null values. Its name differs between jsonargparse's versions.
        return config_parser().dump(content, format, False, skip_validation=True)

    def to_yaml(self) -> str:
        return SAVED_CONFIG_HEADER + self.dump(omit=_NOT_SAVED)


@dataclass(frozen=True)
class _InputOnly:
    """Users can write these, but no section of a Config has such a field."""

    class_path: str | None = setting(None, "your own class, function or object, as module.Name")
    init_args: tuple[dict, ...] = setting((), "its arguments: a mapping, or .init_args.NAME VALUE")
    callbacks: tuple[Component, ...] = setting(
        (), "your own callbacks, each a class path or a mapping with class_path and init_args"
    )
    depth: int | None = setting(
        None,
        "the tuned model of so many layers, whose width, batch, rates and length follow from it",
        at_least=DEPTHS[0],
        at_most=DEPTHS[-1],
    )
    amp: Literal["on", "fp32", "bf16", "fp16", "fp8"] | None = setting(
        None, "mixed precision, in the type that --amp-dtype chooses, or else in bf16"
    )
    use_wandb: Literal["mlflow", "tensorboard", "wandb", "none"] | None = setting(
        None, "the same as --tracker wandb"
    )


SECTIONS: dict[str, Any] = {
    part.name: part.type
    for part in dataclasses.fields(Config)
    if dataclasses.is_dataclass(part.type) and part.name != "components"
}
COMPONENT_PARTS = ("class_path", "init_args")
COMPONENT_KEYS = (*(f"{s}.{p}" for s in COMPONENT_SECTIONS for p in COMPONENT_PARTS), "callbacks")
CONFIG_FIELDS = {
    f"{name}.{f.name}": f for name, kind in SECTIONS.items() for f in dataclasses.fields(kind)
}
FIELDS = CONFIG_FIELDS | {
    key: _InputOnly.__dataclass_fields__[key.rpartition(".")[2]]
    for key in ("model.depth", "backend.amp", "tracking.use_wandb", *COMPONENT_KEYS)
}


@functools.cache
def config_parser() -> SettingsParser:
    return SettingsParser(FIELDS)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _redacted(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_redacted, value))
    return redact_address(value) if isinstance(value, str) else value


def flatten(settings: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {
        f"{s}.{name}": value for s, values in settings.items() for name, value in values.items()
    }
