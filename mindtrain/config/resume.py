"""Compares a config with the checkpoint that it starts from."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path

from mindtrain.checkpoint.folders import CONFIG, has_saved_config
from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.config.automatic import LENGTH_KEYS
from mindtrain.config.resolve import read_config
from mindtrain.config.schema import COMPONENT_SECTIONS, Config, flatten
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.model.config import CONTEXT_SETTINGS, FREE_SETTINGS
from mindtrain.objectives.base import Objective
from mindtrain.optim.config import OPTIMIZERS

# With another value, the saved data position would mean nothing.
_FIXED_ON_RESUME = ("data.max_seq_len", "data.shift_rows", "train.seed", "objective.name")
_RECIPE = ("model.", "optim.", "objective.", *LENGTH_KEYS, "train.global_batch")
# Older checkpoints do not name these.
_ONCE_FIXED = {"model.quantize_base": "none", "optim.param_dtype": "fp32", "data.shift_rows": False}
_START_ANEW = (
    "Flags and --config win over the saved settings: leave them out, or start a new run from "
    "these weights with --init-from."
)
_NAME_AGAIN = (
    "A run's files never make mindtrain import code, so name the same one again, as an argument "
    "of mindtrain.fit or by class_path."
)
_READ_OTHERWISE = (
    "the files have changed since it was saved, or an older mindtrain read them otherwise"
)
_ON_OTHER_DATA = "# This file alone does not repeat the run:"
_FROM_PYTHON = "# Python gave this run"


def check_initialisation(config: Config, source: ModelSource | None, objective: Objective) -> None:
    if source is None:
        if config.model.lora.is_enabled or objective.needs_trained_model:
            say("Warning: this fine-tunes random weights. Name a trained model with --init-from.")
        return
    changes = {
        name: f"model.{name} was {value}, now {getattr(config.model, name)}"
        for name, value in dataclasses.asdict(source.model_config).items()
        if name not in FREE_SETTINGS and value != getattr(config.model, name)
    }
    allowed = CONTEXT_SETTINGS if config.model.positions == "rope" else ()
    if refused := [text for name, text in changes.items() if name not in allowed]:
        raise ConfigError(
            f"The model differs from {source.name}: {'; '.join(refused)}. "
            "Leave those settings out to use the checkpoint's."
        )
    if changes:
        model = config.model
        method = f", by {model.rope_type}" if model.rope_scaling else ""
        say(f"The context changes{method}: {'; '.join(changes.values())}.")


def check_resume(config: Config, components: dict[str, str], source: Checkpoint) -> None:
    """Refuses changes that a resume cannot take, and announces those that alter the result."""
    changes = _changes(config, source)
    refused = [t for key, t in changes.items() if _is_architecture(key) or key in _FIXED_ON_RESUME]
    optimizers = source.manifest.settings["optim"]["name"], config.optim.name
    if len({OPTIMIZERS[name].state for name in optimizers}) > 1:
        refused.append(f"{changes['optim.name']}, which keeps another state")
    for part in sorted({*components, *source.manifest.components}):
        was, now = (c.get(part, "built in") for c in (source.manifest.components, components))
        if was != now:
            raise ConfigError(
                f"Cannot resume {source.folder}: its {part} was {was}, and is now {now}. "
                f"{_NAME_AGAIN} Or start a new run with --init-from."
            )
    if refused:
        raise ConfigError(f"Cannot resume {source.folder}: {'; '.join(refused)}. {_START_ANEW}")
    announced = [text for key, text in changes.items() if key.startswith(_RECIPE)]
    announced += _changed_arguments(config, source)
    if announced:
        say(f"The recipe changes from here on: {'; '.join(announced)}.")


def python_parts_note(config: Config, components: dict[str, str]) -> str:
    """Returns a comment for the run's config.yaml, on the parts that it cannot name."""
    parts = [
        f"the {p} {name}" for p, name in components.items() if not getattr(config.components, p)
    ]
    return f"{_FROM_PYTHON} {', '.join(parts)}. Pass the same to repeat it.\n" if parts else ""


def earlier_data_notes(source: Checkpoint, fingerprint: str) -> str:
    """Returns comments for the run's config.yaml, which names only the newest data."""
    lines = []
    with suppress(OSError):  # A resume does not need that file.
        lines = (source.folder / CONFIG).read_text("utf-8", "replace").splitlines(keepends=True)
    notes = "".join(line for line in lines if line.startswith(_ON_OTHER_DATA))
    if fingerprint == (manifest := source.manifest).data_fingerprint:
        return notes
    paths = json.dumps(manifest.settings["data"]["paths"])
    return f"{notes}{_ON_OTHER_DATA} up to step {manifest.position.step}, its data was {paths}.\n"


def check_restart(folder: Path, components: dict[str, str]) -> None:
    """A run that stopped before its first checkpoint starts again, and needs its parts too."""
    if not has_saved_config(folder):
        return
    saved = read_config(folder / CONFIG)
    note = (folder / CONFIG).read_text(encoding="utf-8").partition(_FROM_PYTHON)[2]
    for section, part in COMPONENT_SECTIONS.items():
        was_own = saved.get(f"{section}.class_path") or f" the {part} " in note
        if was_own and part not in (*components, "data"):  # The saved paths hold the data.
            raise ConfigError(f"Cannot resume {folder}: its {part} was your own. {_NAME_AGAIN}")


def check_resumed_data(config: Config, fingerprint: str, source: Checkpoint) -> None:
    if fingerprint != source.manifest.data_fingerprint:
        changes = [
            text for key, text in _changes(config, source).items() if key.startswith("data.")
        ]
        cause = "; ".join(changes) or _READ_OTHERWISE
        raise ConfigError(
            f"Cannot resume {source.folder} on other data: {cause}. {_START_ANEW} To go on with "
            "other data, name it by --new-data."
        )


def _is_architecture(key: str) -> bool:
    section, name = key.split(".")
    return section == "model" and name not in FREE_SETTINGS


def _changed_arguments(config: Config, source: Checkpoint) -> list[str]:
    """The values stay out of the message, since an argument may be a credential."""
    before, now = source.manifest.init_args, config.saved_init_args()
    return [
        f"{section}.init_args.{name} differs from the checkpoint's {CONFIG}"
        for section in sorted(before.keys() & now.keys())
        for name in sorted(before[section].keys() | now[section].keys())
        if before[section].get(name, ...) != now[section].get(name, ...)
    ]


def _changes(config: Config, source: Checkpoint) -> dict[str, str]:
    before, now = _ONCE_FIXED | flatten(source.manifest.settings), flatten(config.saved_settings())
    return {
        key: f"{key} was {before[key]}, now {value}"
        for key, value in now.items()
        if key in before and before[key] != value
    }
