"""Hugging Face folders and hub names."""

import json
import re
from pathlib import Path
from typing import Any

from mindtrain.errors import CheckpointError, ConfigError
from mindtrain.interop.layouts import Layout, Part, gpt2_layout, llama_layout
from mindtrain.interop.reading.foreign import ForeignModel, shares_head
from mindtrain.interop.reading.hugging_face_config import read_architecture
from mindtrain.interop.reading.tensors import Tensors
from mindtrain.model.config import ModelConfig
from mindtrain.paths import suggest_path
from mindtrain.tokenizer.files import JSON_FILE, MODEL_FILE

CONFIG = "config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_MAX_JSON_BYTES = 2**25
_SHARED_GATE = re.compile(r"\.shared_expert_gate\.weight$")


def download(name: str) -> Path:
    import huggingface_hub

    def fetch(*files: str) -> Path:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(files)))

    try:
        folder = fetch(CONFIG, "tokenizer*", "chat_template.jinja")
    except Exception as error:  # which HTTP library's errors come through depends on the version
        raise _not_supplied(name, error) from None
    _architecture(folder, name)  # refuses before the large files
    try:
        fetch("model*.safetensors", "model.safetensors.index.json")
        if not any(folder.glob("*.safetensors")):
            fetch("pytorch_model*.bin", "pytorch_model.bin.index.json")
    except Exception as error:
        raise _not_supplied(name, error) from None
    return folder


def _not_supplied(name: str, error: Exception) -> CheckpointError:
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    hint = suggest_path(Path(name)) or " Check the name and the connection, or give a local copy."
    return CheckpointError(
        f"{name} does not exist here, and the Hugging Face hub did not supply it: {reason}.{hint}"
    )


def read_folder(folder: Path, name: str) -> ForeignModel:
    settings, files = _architecture(folder, name), Tensors.of_files(_weight_files(folder))
    tensors: Any = files
    if settings["num_layers"] * settings.get("num_experts", 1) > 1000 * len(files):
        raise CheckpointError(f"{name}: {CONFIG} describes far more than the weights hold.")
    gpt2 = settings.get("positions") == "learned"
    prefix = "transformer." if "transformer.wte.weight" in files else ""
    embedding = f"{prefix}wte.weight" if gpt2 else "model.embed_tokens.weight"
    settings["tie_head"] = settings["tie_head"] and shares_head(files, embedding)
    config = ModelConfig(**settings)
    layout = gpt2_layout(config, prefix) if gpt2 else llama_layout(config)
    if any(map(_SHARED_GATE.search, files)):
        tensors = _without_shared_gates(files, name)
    if any(key.endswith(".experts.gate_up_proj") for key in files):
        layout |= _stacked_experts(config)
    has_tokenizer = any((folder / file).exists() for file in (JSON_FILE, MODEL_FILE))
    return ForeignModel(name, config, layout, tensors, str(folder) if has_tokenizer else None)


def _architecture(folder: Path, name: str) -> dict[str, Any]:
    try:
        settings = read_architecture(_read_json(folder / CONFIG))
        ModelConfig(**settings)
    except ConfigError as error:
        raise CheckpointError(f"{name}, {CONFIG}: {error}") from None
    return settings


def _weight_files(folder: Path) -> list[Path]:
    for single in _WEIGHTS:
        if (folder / single).exists():
            return [folder / single]
        if (index := folder / f"{single}.index.json").exists():
            files = _read_json(index).get("weight_map")
            if not isinstance(files, dict):
                raise CheckpointError(f"{index} has no weight_map. Copy it again.")
            return sorted({folder / Path(str(file)).name for file in files.values()})
    raise CheckpointError(f"{folder} has no {' and no '.join(_WEIGHTS)}. Copy the whole model.")


def _read_json(path: Path) -> dict[str, Any]:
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


def _without_shared_gates(files: Tensors, name: str) -> dict[str, Any]:
    """A gate of zeros, as our own exports have, only halves its shared expert."""
    tensors = dict(files)
    for key in filter(_SHARED_GATE.search, files):
        if tensors.pop(key).any():
            raise CheckpointError(f"{name} has {key}: mindtrain has no gate on a shared expert.")
        if (down := _SHARED_GATE.sub(".shared_expert.down_proj.weight", key)) in tensors:
            tensors[down] = tensors[down] / 2
    return tensors


def _stacked_experts(config: ModelConfig) -> Layout:
    count, hidden, width = config.num_experts, config.hidden_size, config.ffn_width
    shapes = {"gate_up": (count, 2 * width, hidden), "down": (count, hidden, width)}
    return {
        f"blocks.{layer}.ffn.{kind.removeprefix('gate_')}": [
            Part(f"model.layers.{layer}.mlp.experts.{kind}_proj", shape)
        ]
        for layer in range(config.num_layers)
        for kind, shape in shapes.items()
    }
