"""Laying one source of settings over another: what carries over, and what does not."""

from collections.abc import Container

from mindtrain.backends.config import SHARDING_SWITCHES
from mindtrain.config.automatic import LENGTH_KEYS
from mindtrain.config.parser import Settings
from mindtrain.model.config import FREE_SETTINGS
from mindtrain.transforms.config import LoraConfig

# A source that sets one of these keys discards what earlier sources said of the related keys.
_REPLACES = {
    "data.paths": ("data.weights",),
    "train.steps": ("train.epochs",),
    "train.epochs": ("train.steps",),
    "train.train_for": ("train.steps", "train.epochs", "train.earlier_lengths", "train.rationale"),
    "train.grad_accum": ("train.global_batch",),
    "backend.grad_checkpointing": ("backend.recompute_layers", "backend.recompute_segments"),
    "train.global_batch": ("train.grad_accum",),
    "backend.precision": ("backend.amp",),
    "memory.budget": ("memory.raise_batch_size",),
}
_KEYS_OUTSIDE_ARCHITECTURE = {f"model.{name}" for name in (*FREE_SETTINGS, *vars(LoraConfig()))}
_KEYS_OUTSIDE_ARCHITECTURE -= {"model.preset", "model.trained_length"}


def merge_sources(*sources: Settings) -> Settings:
    merged: Settings = {}
    for settings in sources:
        merged = without_other_model(merged, settings)
        if _differ("backend.name", merged, settings):  # Its sharding switches do not carry over.
            merged = without(merged, {f"backend.{name}" for name in SHARDING_SWITCHES})
        for key, value in settings.items():
            # The same number of paths means that the data has moved, so its weights still apply.
            moved = key == "data.paths" and len(value) == len(merged.get(key, ()))
            for replaced in _REPLACES.get(key, ()) if value is not None and not moved else ():
                merged.pop(replaced, None)
        if any(_differ(key, merged, settings) for key in LENGTH_KEYS):
            # A resume reads the earlier lengths from its checkpoint.
            merged = without(merged, ("train.earlier_lengths", "train.rationale"))
        names_batch = settings.get("train.batch_size") or settings.get("train.grad_accum")
        if names_batch and merged.get("memory.budget") and "memory.budget" not in settings:
            merged["memory.raise_batch_size"] = False  # The flag wins over the file's budget.
        merged |= settings
    return merged


def _differ(key: str, lower: Settings, higher: Settings) -> bool:
    return key in lower and key in higher and lower[key] != higher[key]


def without_other_model(lower: Settings, higher: Settings) -> Settings:
    """Sizes that were given for one preset do not carry over to another."""
    return without(lower, architecture_of(lower) if _differ("model.preset", lower, higher) else ())


def without(settings: Settings, keys: Container[str]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys}


def architecture_of(settings: Settings) -> Settings:
    model = {key: value for key, value in settings.items() if key.startswith("model.")}
    return without(model, _KEYS_OUTSIDE_ARCHITECTURE)
