"""A folder that transformers and vLLM load with no remote code."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from mindtrain.console import say
from mindtrain.interop.families import family_of
from mindtrain.interop.families.family import IS_BASE, TRAINED_LENGTH, Model
from mindtrain.interop.writing.gguf_vocabulary import vocabulary_kind
from mindtrain.interop.writing.job import SAMPLE, ExportJob
from mindtrain.interop.writing.model_card import model_card
from mindtrain.interop.writing.tokenizer_json import describe_tokenizer
from mindtrain.kernels import ao
from mindtrain.tokenizer.base import CONFIG_FILE, DATA_TOKENS, JSON_FILE

_KEPT_TOKENS = ("bos_token", "pad_token", "unk_token", DATA_TOKENS)


def why_unsupported(job: ExportJob) -> str | None:
    _, family = family_of(job.config)
    if describe_tokenizer(job.tokenizer) is None:
        return "its SentencePiece model is neither BPE nor unigram"
    return family.why_not_in_transformers(job.config) or family.why_unsupported(job.config)


def write(job: ExportJob, folder: Path) -> None:
    config, why = job.config, f"{job.config.model_type} cannot be written"
    if family_of(config)[0] == "qwen2" and vocabulary_kind(job.tokenizer) != "qwen2":
        why = "transformers would split a qwen2 model's text as Qwen does, unlike this tokenizer"
        config = replace(config, model_type="smollm3" if config.sliding_window else "llama")
    if job.config.model_type not in (None, model_type := family_of(config)[0]):
        say(f"Writing it as {model_type}, which gives the same logits: {why}.")
    ids = {"bos_token_id": job.tokenizer.bos_id, "eos_token_id": job.tokenizer.eos_id}
    kind = {} if job.is_chat_model else {IS_BASE: True}  # The folder gets a template either way.
    write_model((config, job.source.weight), job.dtype, folder, ids | kind)
    write_tokenizer(job, folder)
    (folder / "README.md").write_text(model_card(job, config), "utf-8")


def write_model(model: Model, dtype: torch.dtype, folder: Path, more: dict[str, Any]) -> None:
    model_type, family = family_of(model[0])
    config, weights = family.for_transformers(model)
    stored = {name: tensor.to(dtype) for name, tensor in family.write_tensors(config, weights)}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    content = {"model_type": model_type} | family.write_config(config)
    content["torch_dtype"] = str(dtype).removeprefix("torch.")
    write_json(folder / "config.json", content | more | {TRAINED_LENGTH: config.trained_length})


def write_tokenizer(job: ExportJob, folder: Path) -> None:
    write_json(folder / JSON_FILE, describe_tokenizer(job.tokenizer))
    write_json(folder / CONFIG_FILE, _tokenizer_settings(job))
    # A model that names no ends of its own also stops where the template that it is given does.
    turn_end = [] if "eos_token_id" in job.tokenizer.model_ids else [job.chat.end_id]
    ends = list(dict.fromkeys([*job.chat.stop_ids, *turn_end]))
    ids = {"bos_token_id": job.tokenizer.bos_id, "eos_token_id": ends}
    padding = job.tokenizer.model_ids.get("pad_token_id", job.tokenizer.eos_id)
    write_json(folder / "generation_config.json", ids | {"pad_token_id": padding})


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")


@torch.no_grad()
def check(job: ExportJob, folder: Path) -> str | None:
    if importlib.util.find_spec("transformers") is None:
        return None
    ao.import_before_transformers()
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    job.check_ids(theirs.encode(SAMPLE), "transformers")
    logits = load_model(job, folder)(job.sample_ids).logits
    return job.check_logits(logits, "transformers", job.dtype) + " and ids"


def load_model(job: ExportJob, folder: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    # Its grouped products need aligned widths, which is no property of the export.
    options = {"experts_implementation": "eager"} if job.config.use_moe else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **options)


def _tokenizer_settings(job: ExportJob) -> dict[str, Any]:
    own, end = job.tokenizer.settings, job.tokenizer.spelling(job.tokenizer.eos_id)
    return {
        # The generic class reads tokenizer.json as it is; a model's own would rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": end,
        "pad_token": end,
        **{key: own[key] for key in _KEPT_TOKENS if own.get(key)},
        "model_max_length": job.config.max_positions,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "chat_template": job.chat.source,
    }
