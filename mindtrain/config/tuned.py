"""Fills in the settings that the tuned family's rules decide. What the user has set stays."""

import dataclasses
import math
from typing import Any

from mindtrain.config.schema import Config, ModelSection, flatten
from mindtrain.model import family
from mindtrain.model.presets import preset_settings
from mindtrain.optim.config import pretraining_lr
from mindtrain.planning import recipe

_CHOSEN = ("model.", "train.", "optim.", "data.max_seq_len", "data.shift_rows")


def follows_rules(config: Config) -> bool:
    """They are for new weights, and a resumed run has its settings already."""
    is_tuned = config.has_open_depth or family.depth_of(config.model.preset) is not None
    return is_tuned and not config.checkpoint.init_from


def at_depth(config: Config, depth: int) -> Config:
    given = {k: v for k, v in vars(config.model).items() if f"model.{k}" in config.given}
    model = ModelSection(**preset_settings(family.preset_name(depth)) | given)
    return _with_open(dataclasses.replace(config, model=model), _row_length(model))


def fixed_tokens(config: Config, text_tokens: float, groups: int) -> float | None:
    """Returns the tokens to train on, if the user's settings decide them."""
    train = config.train
    if "train.epochs" in config.given and train.epochs and math.isfinite(text_tokens):
        return train.epochs * text_tokens
    if "train.steps" in config.given and train.steps and sets_global_batch(config):
        return train.steps * train.rows_per_step(groups) * config.data.max_seq_len
    return None


def by_rules(
    config: Config,
    tokens: float | None,
    text_tokens: float,
    groups: int,
    most_steps: float = math.inf,
) -> Config:
    """Without `tokens`, the run gets as many as suit the model and the text.

    `text_tokens` is infinite for a text that has not been counted. `groups` of devices each have
    rows of their own. The time allows `most_steps`, however small they are.
    """
    config = _with_open(config, _row_length(config.model))
    model, train, length = config.model, config.train, config.data.max_seq_len
    steps = train.steps if "train.steps" in config.given else None
    suited = recipe.suited_tokens(model)
    wanted = min(tokens or suited, recipe.MOST_REPEATS * text_tokens)
    wanted = fixed_tokens(config, text_tokens, groups) or wanted

    settings: dict[str, Any] = {}
    rows = train.rows_per_step(groups)
    if not sets_global_batch(config):
        batch = max(recipe.batch_tokens(wanted), wanted / most_steps)
        rows = recipe.round_rows((wanted / steps if steps and tokens else batch) / length)
        if "train.batch_size" in config.given:
            rows = max(rows, (train.batch_size or 1) * groups)
        settings["train.global_batch"] = rows
    if not (config.memory.budget or train.grad_accum):  # A budget chooses its own.
        share = math.ceil(rows / groups)
        settings["train.batch_size"] = math.ceil(
            share / math.ceil(share * length / recipe.MICRO_BATCH_TOKENS)
        )
    steps = steps or max(1, int(min(wanted / (rows * length), most_steps)))
    if not train.epochs:
        settings["train.steps"] = steps

    settings |= recipe.optimizer_settings(model, steps)
    name = config.optim.name if "optim.name" in config.given else settings["optim.name"]
    lr = pretraining_lr(name, model.hidden_size)
    if name == "muon":
        lr = recipe.muon_rate(model, wanted, rows * length)
    if "optim.lr" in config.given:
        lr = config.optim.lr
    settings["optim.lr"] = lr = max(lr, config.optim.min_lr or 0)
    settings |= recipe.regularisation(lr, steps, steps * rows * length / text_tokens)
    if "optim.weight_decay" in config.given:  # It then holds for all weights.
        del settings["optim.embedding_weight_decay"]
    return _with_open(config, settings)


def as_chosen(config: Config, saved: dict[str, dict[str, Any]]) -> Config:
    """Takes what an earlier start of this same command chose."""
    settings = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in flatten(saved).items()
        if key.startswith(_CHOSEN)
    }
    if config.train.grad_accum:  # Only one of the two may be set.
        del settings["train.global_batch"]
    chosen = {key for key, value in settings.items() if value is not None}
    return dataclasses.replace(_with_open(config, settings), given=config.given | chosen)


def sets_global_batch(config: Config) -> bool:
    return not config.given.isdisjoint(("train.global_batch", "train.grad_accum"))


def _row_length(model: ModelSection) -> dict[str, Any]:
    return {"data.max_seq_len": recipe.row_length(model)}


def _with_open(config: Config, settings: dict[str, Any]) -> Config:
    sections: dict[str, dict[str, Any]] = {}
    for key, value in settings.items():
        if key not in config.given:
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
    for section, values in sections.items():
        config = config.changed(section, **values)
    return config
