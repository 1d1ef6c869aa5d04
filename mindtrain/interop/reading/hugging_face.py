"""Hugging Face folders and hub names."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.hub import download_snapshot
from mindtrain.interop.families import FAMILIES
from mindtrain.interop.families.family import IS_BASE, TRAINED_LENGTH, ConfigReader, Family
from mindtrain.interop.reading.foreign import ForeignModel, Tensors, shares_head, tokenizer_in
from mindtrain.model.config import ModelConfig
from mindtrain.model.presets import IMPORTED
from mindtrain.tokenizer.loading import TOKENIZER_FILES

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MAX_JSON_BYTES = 2**25


def download(name: str, with_weights: bool = True) -> Path:
    def fetch(*patterns: str) -> Path:
        return download_snapshot(name, patterns, CheckpointError)

    folder = fetch(CONFIG, ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *TOKENIZER_FILES)
    if not (folder / ADAPTER_CONFIG).exists():
        _read_config(folder, name)  # An unknown architecture is refused before the large files.
    if not with_weights:
        return folder
    folder = fetch("model*.safetensors", "model.safetensors.index.json")
    if not any(folder.glob("model*.safetensors")):
        folder = fetch("pytorch_model*.bin", "pytorch_model.bin.index.json")
    return folder


def read_folder(folder: Path, name: str) -> ForeignModel:
    (family, config), tensors = _read_config(folder, name), Tensors(_weight_files(folder))
    if config.num_layers * (config.num_experts if config.use_moe else 1) > 1000 * len(tensors):
        raise CheckpointError(f"{name}: {CONFIG} describes far more than the weights hold.")
    tensors.keep_text_model(family.text_name, name)
    family.read_tensors(tensors, name)
    config = replace(config, **family.settings_in_tensors(tensors))
    embedding = family.layout(config, tensors)["embedding"][0].name
    config = replace(config, tie_head=config.tie_head and shares_head(tensors, embedding))
    return ForeignModel(name, config, family.layout(config, tensors), tensors, tokenizer_in(folder))


class Architecture(ForeignModel):
    """A model of which only config.json is at hand. That is enough for a plan."""

    def __post_init__(self) -> None:
        pass

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        raise CheckpointError(f"{self.name} is needed with its weights. Give the whole model.")


def read_architecture(folder: Path, name: str) -> ForeignModel:
    """Weights that are at hand are read too, since they may show an untied head."""
    if has_weights(folder) and all(file.exists() for file in _weight_files(folder)):
        return read_folder(folder, name)
    return Architecture(name, _read_config(folder, name)[1], {}, {}, tokenizer_in(folder))


def has_weights(folder: Path) -> bool:
    return any(
        (folder / f"{file}{end}").exists() for file in _WEIGHTS for end in ("", ".index.json")
    )


def _read_config(folder: Path, name: str) -> tuple[Family, ModelConfig]:
    reader = ConfigReader({"model_type": "missing"} | read_json(folder / CONFIG))
    try:
        family = FAMILIES[model_type := reader.require("model_type", *FAMILIES)]
        settings = family.read_config(reader)
        usual = settings.get("trained_length", settings["max_positions"])
        settings["trained_length"] = reader.take(TRAINED_LENGTH, int, usual)
        settings["is_base"] = reader.take(IS_BASE, bool, False)
        reader.refuse_unknown()
        return family, ModelConfig(preset=IMPORTED, model_type=model_type, **settings)
    except ConfigError as error:
        raise CheckpointError(f"{name}, {CONFIG}: {error}") from None


def _weight_files(folder: Path) -> list[Path]:
    for single in _WEIGHTS:
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            files = read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise CheckpointError(f"{index} has no weight_map. Copy it again.")
            return sorted({folder / Path(str(file)).name for file in files.values()})
    raise CheckpointError(f"{folder} has no {' and no '.join(_WEIGHTS)}. Copy the whole model.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is past the limit of {_MAX_JSON_BYTES:,} bytes")
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
        raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError, OSError) as error:
        raise CheckpointError(
            f"Cannot read {path}: {error}. Repair it, or copy it again."
        ) from None
