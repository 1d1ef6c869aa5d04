"""Merges the sources of settings: a resumed run's, then the config file's, then the flags."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mindtrain.backends.launcher import Launch
from mindtrain.checkpoint.config import LATEST, CheckpointConfig
from mindtrain.checkpoint.folders import (
    CONFIG,
    choose_run_folder,
    has_saved_config,
    is_only_scored,
    is_saved_config,
    resumable_runs,
    run_of,
    saved_steps,
)
from mindtrain.config import automatic, schema, timed, tuned
from mindtrain.config.compat import COMPAT_FIELDS, STAGES, translate
from mindtrain.config.components import Component, Components
from mindtrain.config.files import find_config, is_shipped, load_yaml, read_bytes
from mindtrain.config.inherited import saved_settings, with_resumed
from mindtrain.config.merging import architecture_of, merge_sources, without
from mindtrain.config.named_code import CODE_KEYS, check_named_code, with_absolute_file
from mindtrain.config.names import normalise
from mindtrain.config.parser import Settings, SettingsParser
from mindtrain.config.schema import COMPONENT_KEYS, FIELDS, SECTIONS, Config, ModelSection, flatten
from mindtrain.console import say
from mindtrain.data.config import DataConfig
from mindtrain.errors import ConfigError, naming_role
from mindtrain.model.config import CONTEXT_SETTINGS, ModelConfig
from mindtrain.model.family import preset_name
from mindtrain.model.presets import preset_settings
from mindtrain.objectives.config import REINFORCEMENT
from mindtrain.optim.config import OptimConfig, pretraining_lr
from mindtrain.paths import expand_home

INPUT_FIELDS = FIELDS | COMPAT_FIELDS
# A flag that chooses one of our own parts wins over the class that the config file names.
_BUILT_IN_CHOICE = {
    "model": "model.preset",
    "data": "data.paths",
    "objective": "objective.name",
    "optim": "optim.name",
}
_KEYS_THAT_NAME_A_RUN = (
    "checkpoint.out_dir",
    "checkpoint.run_name",
    "model.preset",
    "data.paths",
    "train.train_for",
)


@functools.cache
def _parser() -> SettingsParser:
    return SettingsParser(INPUT_FIELDS)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config, ranks: int | None = None
) -> Config:
    """Takes a YAML file, the name of a shipped one, or a mapping with the same keys.

    In a mapping, the key `config` names a file whose settings the other keys override.
    """
    if isinstance(source, Config):
        return source
    settings = dict(source) if isinstance(source, Mapping) else {"config": Path(source)}
    file = settings.pop("config", None)
    return resolve(file, _parser().parse_pairs(settings.items()), ranks)


def read_config(path: Path) -> Settings:
    pairs, places = load_yaml(path)
    settings = []
    for name, value in pairs:
        if normalise(name) == "version":
            if value not in map(str, range(1, schema.CONFIG_VERSION + 1)):
                raise ConfigError(
                    f"{places[name]}this mindtrain reads up to version {schema.CONFIG_VERSION}, "
                    f"not {value!s:.80}. Upgrade mindtrain."
                )
        elif name.startswith("_") and path.suffix.lower() == ".json":
            continue  # JSON has no other way to hold a comment.
        elif value is not None or normalise(name) not in SECTIONS:  # A section may be empty.
            settings.append((name, value))
    parsed = _resolve_paths_and_aliases(_parser().parse_pairs(settings, places))
    if parsed.get("data.paths") == () and is_saved_config(path):
        parsed.setdefault("data.sample", "python")  # Older runs had no other.
    return parsed


def _read_with_base(path: Path, flags: Settings) -> Settings:
    """Each JSON config of train-llm-from-scratch lies on top of the base.json beside it."""
    settings, base = read_config(path), path.with_name("base.json")
    if path.suffix.lower() != ".json":
        return settings
    if base != path and base.is_file() and b'"n_embed"' in read_bytes(base).replace(b"\0", b""):
        say(f"Reading {base} too, under {path.name}.")
        settings = read_config(base) | settings
    if settings.keys().isdisjoint(COMPAT_FIELDS.keys() - {"compat.save_dir"}):
        return settings
    # Their files name a card and LoRA's scale, whether or not the run has either.
    if settings.get("backend.device") == "cuda":
        del settings["backend.device"]
    if not (settings | flags).get("model.lora_rank"):
        settings.pop("model.lora_alpha", None)
    stage = {"objective.name": path.stem} if path.stem in STAGES else {}
    schedule = "constant" if path.stem in REINFORCEMENT else "cosine"
    return {"optim.schedule": schedule} | stage | settings


def _resolve_paths_and_aliases(parsed: Settings) -> Settings:
    """Makes one source's paths absolute, and applies the keys that stand for others."""
    settings = {key: with_absolute_paths(key, value) for key, value in parsed.items()}
    for key in settings:
        if key.endswith(".init_args"):
            settings[key] = functools.reduce(_merge_arguments, settings[key], Settings())
    depth = settings.pop("model.depth", None)
    if depth and settings.setdefault("model.preset", preset_name(depth)) != preset_name(depth):
        raise ConfigError("--depth names a model of the tuned family. Leave out --model.")
    tracking_keys = [key for key in settings if key in ("tracking.tracker", "tracking.use_wandb")]
    uses_wandb = settings.pop("tracking.use_wandb", None) not in ("none", None)
    if uses_wandb and tracking_keys[-1] == "tracking.use_wandb":  # The later of the two wins.
        settings["tracking.tracker"] = "wandb"
    # As in other trainers, `amp` switches and `amp_dtype` chooses. Where they come from
    # different sources, `amp` has to stay until the sources are merged.
    amp = settings.pop("backend.amp", None)
    if amp == "fp32" or (amp == "on" and "backend.precision" not in settings):
        settings["backend.amp"] = amp
    elif amp:
        settings.setdefault("backend.precision", amp)
    return settings


def with_absolute_paths(key: str, value: Any) -> Any:
    """Makes local paths absolute, so that a saved config works from any folder."""
    if isinstance(value, tuple):
        return tuple(with_absolute_paths(key, item) for item in value)
    if key == "train.tasks" and "=" in value and "://" not in value:
        task, _, path = value.partition("=")
        return f"{task}={expand_home(path).absolute()}" if path else value
    if key in CODE_KEYS and value:
        return with_absolute_file(value)
    is_output = key.endswith((".out_dir", ".resume", ".save_dir", ".out_ckpt", ".ckpt_dir"))
    if is_output or not (INPUT_FIELDS[key].metadata["path"] and value):
        return value
    is_data = key.endswith(("paths", "_path")) and key != "compat.reward_model_path"
    is_local = "://" not in value and (is_data or Path(value).exists())
    return str(Path(value).absolute()) if is_local or key == "data.cache_dir" else value


def _merge_arguments(lower: dict[str, Any], higher: dict[str, Any]) -> dict[str, Any]:
    """Merges nested arguments. Those of one class do not carry over to another."""
    if lower.get("class_path", higher.get("class_path")) != (lower | higher).get("class_path"):
        return higher
    nested = [key for key in higher if type(lower.get(key)) is type(higher[key]) is dict]
    return lower | higher | {key: _merge_arguments(lower[key], higher[key]) for key in nested}


def resolve(config_file: str | Path | None, flags: Settings, ranks: int | None = None) -> Config:
    """`ranks` are those that the run will have: by default, this launcher's."""
    file: Settings = {}
    flags, path = _resolve_paths_and_aliases(flags), config_file and find_config(config_file)
    if path:
        name = {} if path.stem == "config" else {"checkpoint.run_name": path.stem}
        file = name | _read_with_base(path, flags)
    implied, file, flags = translate(file, flags)
    # Only what the user gave this time can name code. A resumed run's files cannot.
    components = _components(file, flags)
    file, flags = without(file, COMPONENT_KEYS), without(flags, COMPONENT_KEYS)
    cause = "The settings given imply" if implied else "--train-for implies"
    implied = timed.implied_settings(merge_sources(implied, file, flags)) | implied
    ranks = ranks or Launch.detect().size
    given = merge_sources(implied, file, flags)
    saved_in = path.parent if path and is_saved_config(path) else None
    is_ours = bool(path and is_shipped(path))
    suggested = file.keys() & automatic.SUITED_TO_DATA if is_ours else set()
    named = set() if is_ours else _changed_by(file)
    if resumed := _resumed_settings(given):
        if automatic.was_suited_to_data(resumed.get(automatic.KEY, ())):
            file = without(file, suggested)
        settings = with_resumed(resumed, implied, file, flags, ranks)
        own = [key for key, value in (file | flags).items() if value != resumed.get(key)]
        settings, suggested = automatic.without_entries(settings, own), set()
    else:
        if saved_in or automatic.KEY in file:
            file, suggested = automatic.derive_again(file, flags, ranks)
        settings = _with_first_weights(implied, file, flags, config_file)
        settings = automatic.without_entries(settings, flags)
    check_named_code(settings, given)
    _announce_implied(cause, implied, settings)
    typed = frozenset(key for key, value in flags.items() if value is not None)
    config = dataclasses.replace(
        _build(settings, components),
        suggested=frozenset(suggested - flags.keys()),
        typed=typed,
        repeated_run=saved_in and (run_of(saved_in) or saved_in),
        named=typed | (named & settings.keys()),
    )
    if config.checkpoint.new_paths:  # The saved length was given for the old data.
        inherited = set(automatic.LENGTH_KEYS) - given.keys()
        config = dataclasses.replace(config, given=config.given - inherited)
    if tuned.follows_rules(config) and not (resumed or config.has_open_depth):
        return tuned.by_rules(config, None, math.inf, ranks)  # until the text has been counted
    return config


def _changed_by(file: Settings) -> set[str]:
    """A saved config lists every key, so only those count that differ from what is usual."""
    usual = {key: field.default for key, field in schema.CONFIG_FIELDS.items()}
    with suppress(ConfigError):  # A flag may name another preset.
        usual |= flatten({"model": preset_settings(file.get("model.preset", ModelConfig.preset))})
    chosen = {"checkpoint.run_name", *automatic.parse_entries(file.get(automatic.KEY, ()))}
    return {key for key, value in file.items() if value not in (None, usual.get(key))} - chosen


def _announce_implied(cause: str, implied: Settings, settings: Settings) -> None:
    used = [_as_flag(key, value) for key, value in implied.items() if settings.get(key) == value]
    if used:
        say(f"{cause} {', '.join(used)}.")


def _as_flag(key: str, value: Any) -> str:
    return f"--{key} {' '.join(value) if isinstance(value, tuple) else value}"


def _components(file: Settings, flags: Settings) -> Components:
    found = {}
    for prefix, name in schema.COMPONENT_SECTIONS.items():
        lower, higher = (
            {k: v for k, v in section(settings, prefix).items() if k in schema.COMPONENT_PARTS}
            for settings in (file, flags)
        )
        given = (
            {}
            if flags.get(_BUILT_IN_CHOICE[prefix]) and not higher
            else _merge_arguments(lower, higher)
        )
        if given.get("class_path"):
            found[name] = Component(**given)
        elif given.get("init_args"):
            raise ConfigError(f"{prefix}.init_args needs a class. Add {prefix}.class_path.")
    callbacks = (file | flags).get("callbacks", ())  # `--callbacks none` gives (None,).
    return Components(**found, callbacks=tuple(filter(None, callbacks)))


def _with_first_weights(
    implied: Settings, file: Settings, flags: Settings, config_file: str | Path | None
) -> Settings:
    """Merges the file and the flags with the settings that --init-from brings."""
    given = merge_sources(implied, file, flags)
    if source := given.get("checkpoint.init_from"):
        from mindtrain.interop.sources import open_source

        with naming_role("first weights", "--init-from"):
            model = dataclasses.asdict(open_source(source).model_config)
        architecture = architecture_of(flatten({"model": model}))
        if file.get("model.rope_scaling"):  # A file can extend the context, as the flags can.
            context = {f"model.{name}" for name in CONTEXT_SETTINGS}
            architecture |= {key: file[key] for key in context & file.keys()}
        if any(architecture.get(key, value) != value for key, value in file.items()):
            say(f"The model is that of {source}, not that of {config_file}.")
        inherited = {"model.balance_weight": model["balance_weight"]}
        return merge_sources(inherited, implied, file, architecture, flags)
    return given


def _resumed_settings(given: Settings) -> Settings:
    checkpoint = CheckpointConfig(**section(given, "checkpoint"))
    if checkpoint.resume and is_only_scored(Path(checkpoint.resume)):
        in_place = {"checkpoint.out_dir": checkpoint.resume}
        return without(read_config(Path(checkpoint.resume, CONFIG)), COMPONENT_KEYS) | in_place
    if checkpoint.resume != LATEST:
        return saved_settings(Path(checkpoint.resume)) if checkpoint.resume else {}
    run = choose_run_folder(
        checkpoint, timed.run_name(given.get("model.preset"), given.get("train.train_for"))
    )
    in_place = {"checkpoint.out_dir": str(run)}
    if saved_steps(run):
        return saved_settings(run) | in_place
    if has_saved_config(run):  # The run stopped before its first checkpoint.
        return without(read_config(run / CONFIG), COMPONENT_KEYS) | in_place
    if given.keys().isdisjoint(_KEYS_THAT_NAME_A_RUN) and (runs := resumable_runs()):
        raise ConfigError(f"Say which run: --resume {' or '.join(map(str, runs[-5:]))}.")
    return {}


def section(settings: Settings, name: str) -> Settings:
    return {
        key.split(".")[1]: value for key, value in settings.items() if key.startswith(f"{name}.")
    }


def _build(settings: Settings, components: Components) -> Config:
    amp = settings.pop("backend.amp", None)
    if settings.get("optim.param_dtype") == "bf16":
        settings.setdefault("backend.precision", "bf16")
    if amp == "fp32":
        settings["backend.precision"] = "fp32"
    elif amp and settings.get("backend.precision", "fp32") == "fp32":
        settings["backend.precision"] = "bf16"
    given = section(settings, "model")
    model = ModelSection(**preset_settings(given.get("preset", ModelConfig.preset)) | given)
    rate = pretraining_lr(settings.get("optim.name", OptimConfig.name), model.hidden_size)
    rate = max(rate, settings.get("optim.min_lr") or 0)
    length = min(DataConfig.max_seq_len, model.max_positions)
    keys = frozenset(key for key, value in settings.items() if value is not None)
    turned_off = frozenset(settings) - keys
    settings = {"optim.lr": rate, "data.max_seq_len": length} | settings
    parts = {
        name: kind(**section(settings, name)) for name, kind in SECTIONS.items() if name != "model"
    }
    config = Config(
        model,
        **parts,
        components=components,
        has_default_lr="optim.lr" not in keys,
        given=keys,
        turned_off=turned_off,
    )
    return config.with_default_lr()
