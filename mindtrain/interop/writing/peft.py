"""A LoRA run's adapters alone, as PEFT loads them onto the base model."""

import importlib.util
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mindtrain.checkpoint import manifest
from mindtrain.checkpoint.reading import Checkpoint
from mindtrain.console import say
from mindtrain.errors import CheckpointError
from mindtrain.interop.families import family_of
from mindtrain.interop.layouts import Layout
from mindtrain.interop.reading.hugging_face import ADAPTER_CONFIG
from mindtrain.interop.sources import open_source
from mindtrain.interop.writing import hugging_face
from mindtrain.interop.writing.job import ExportJob
from mindtrain.interop.writing.model_card import model_card
from mindtrain.kernels import ao
from mindtrain.model.config import CONTEXT_SETTINGS, ModelConfig
from mindtrain.transforms.lora import joint_factors

_STRETCH = [name for name in CONTEXT_SETTINGS if name != "max_positions"]


def why_unsupported(job: ExportJob) -> str | None:
    if not (isinstance(job.source, Checkpoint) and job.source.adapted):
        return "it has no LoRA adapters"
    base = _base_config(job.source)
    if base and any(getattr(base, name) != getattr(job.config, name) for name in _STRETCH):
        return "the run has stretched its base's context, which an adapter cannot record"
    return hugging_face.why_unsupported(job)


def _base_config(source: Checkpoint) -> ModelConfig | None:
    """Is None if the run had no base, or if that is out of reach now."""
    name = source.manifest.settings["checkpoint"]["init_from"]
    with suppress(CheckpointError):
        return open_source(name).model_config if name else None
    return None


def write(job: ExportJob, folder: Path) -> None:
    source, (_, family) = job.source, family_of(job.config)
    assert isinstance(source, Checkpoint)
    layout = family.layout(replace(job.config, head_bias=False))
    factors: dict[str, tuple[Tensor, Tensor]] = {}
    for name, parts in source.adapted.items():
        read, theirs = source.factors_of(name), [part.name for part in layout[name]]
        if len(theirs) < len(parts):  # GPT-2 has one matrix for queries, keys and values.
            factors[theirs[0]] = joint_factors(parts, read)
            continue
        for part, target in zip(parts, theirs, strict=True):
            if read(f"{part}_a") is not None:
                factors[target] = joint_factors({part: parts[part]}, read)
    tensors = {
        f"base_model.model.{name.removesuffix('weight')}lora_{letter}.weight": factor.to(job.dtype)
        for name, pair in factors.items()
        for letter, factor in zip("AB", pair, strict=True)
    }
    tables = _tables_with_trained_rows(source, layout)
    tokens = list(source.lora.lora_token_ids)
    for name, module in tables.items():  # PEFT stores the rows themselves, and not their changes.
        rows = source.weight(name, source.spec.parameters[name].shape)[tokens].to(job.dtype)
        tensors[f"base_model.model.{module}.token_adapter.trainable_tokens_delta"] = rows
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    ranks = {".".join(name.split(".")[-3:-1]): len(a) for name, (a, _) in factors.items()}
    is_transposed = any(part.transposed for parts in layout.values() for part in parts)
    settings = _settings(source, ranks) | {"fan_in_fan_out": is_transposed}
    if tables:
        short_names = (module.rpartition(".")[2] for module in tables.values())
        settings["trainable_token_indices"] = dict.fromkeys(short_names, tokens)
    hugging_face.write_json(folder / "adapter_config.json", settings)
    hugging_face.write_tokenizer(job, folder)
    (folder / "README.md").write_text(model_card(job, job.config, is_adapter=True), "utf-8")
    base = Path(source.manifest.settings["checkpoint"]["init_from"] or "")
    is_ours_only = any((base / file).exists() for file in (manifest.FILE_NAME, ADAPTER_CONFIG))
    if base.is_file() or is_ours_only or job.config.model_type == "gemma3":
        say(f"PEFT needs the base in its form too: mindtrain export --checkpoint {base} --out BASE")
    original, size = _base_config(source), job.config.vocab_size
    if original is None:
        say("The base is out of reach, so it was not checked that the adapter fits it.")
    elif original.vocab_size < size:
        say(f"Tokens were added, so call resize_token_embeddings({size}) on the base first.")
    if len(ends := job.chat.stop_ids) > 1 and job.tokenizer.chat_template:
        say(f"PEFT stops where its base does. To end at a turn's end, pass eos_token_id={ends}.")


def _tables_with_trained_rows(source: Checkpoint, layout: Layout) -> dict[str, str]:
    """Maps our name for each to the path of transformers' module."""
    names = ("embedding", "head") if source.lora.lora_token_ids else ()
    return {n: layout[n][0].name.removesuffix(".weight") for n in names if n in layout}


def _settings(source: Checkpoint, ranks: dict[str, int]) -> dict[str, Any]:
    rank, scale = source.lora.lora_rank, source.lora.scale
    wider = {module: own for module, own in ranks.items() if own != rank}
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.manifest.settings["checkpoint"]["init_from"],
        "target_modules": sorted(ranks),
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": wider,
        "alpha_pattern": {module: scale * own for module, own in wider.items()},
    }


@torch.no_grad()
def check(job: ExportJob, folder: Path) -> str | None:
    if importlib.util.find_spec("peft") is None:
        return None
    ao.import_before_transformers()
    import peft

    assert isinstance(job.source, Checkpoint)
    with tempfile.TemporaryDirectory(dir=folder) as base:
        unadapted = job.config, job.source.stored_weight
        hugging_face.write_model(unadapted, torch.float32, Path(base), {})
        model = peft.PeftModel.from_pretrained(hugging_face.load_model(job, Path(base)), folder)
        logits = model(job.sample_ids).logits
        del model
    return job.check_logits(logits, "PEFT", job.dtype)
