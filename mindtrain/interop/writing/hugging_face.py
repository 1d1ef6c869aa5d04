"""A folder that transformers and vLLM load with no remote code."""

import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from mindtrain.interop.layouts import gpt2_layout, llama_layout, split_into_parts
from mindtrain.interop.reading.hugging_face_config import TRAINED_LENGTH
from mindtrain.interop.writing.families import Model, as_gpt2, why_not_stock, with_zeros
from mindtrain.interop.writing.job import SAMPLE, Job
from mindtrain.interop.writing.tokenizer_json import describe_tokenizer
from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import count_parameters
from mindtrain.tokenizer.files import CONFIG_FILE, JSON_FILE

FILE_ENDING = None
_KEPT_TOKENS = ("bos_token", "pad_token", "unk_token")


def obstacle(job: Job) -> str | None:
    config = job.config
    if config.use_moe and config.qk_norm and config.shared_experts:
        return "Qwen3-MoE has no shared expert, and Qwen2-MoE no QK-norm"
    if config.use_moe and config.attention_bias and not config.qk_norm:
        return "Qwen2-MoE has no bias on the attention output"
    if describe_tokenizer(job.tokenizer) is None:
        return "its SentencePiece model is neither BPE nor unigram"
    return why_not_stock(config)


def write(job: Job, folder: Path) -> None:
    end = job.tokenizer.eos_id
    ids = {"bos_token_id": [*job.tokenizer.start_ids, end][0], "eos_token_id": end}
    kind = write_model((job.config, job.source.weight), job.dtype, folder, ids)
    stops = {"eos_token_id": job.chat.stop_ids, "pad_token_id": end}
    _write_json(folder / "generation_config.json", ids | stops)
    write_tokenizer(job, folder)
    (folder / "README.md").write_text(_model_card(job, kind), "utf-8")


def write_model(model: Model, dtype: torch.dtype, folder: Path, more: dict[str, Any]) -> str:
    kind, (config, weights) = _stock_form(model)
    layout = gpt2_layout(config) if kind == "GPT2" else llama_layout(config)
    tensors = split_into_parts(layout, config, weights)
    tensors = _with_shared_gates(tensors) if kind == "Qwen2Moe" else tensors
    stored = {name: tensor.to(dtype) for name, tensor in tensors}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = _settings(kind, config) | {"torch_dtype": str(dtype).removeprefix("torch.")}
    _write_json(folder / "config.json", settings | more | {TRAINED_LENGTH: config.trained_length})
    return kind


def write_tokenizer(job: Job, folder: Path) -> None:
    _write_json(folder / JSON_FILE, describe_tokenizer(job.tokenizer))
    _write_json(folder / CONFIG_FILE, _tokenizer_settings(job))


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False), "utf-8")


@torch.no_grad()
def check(job: Job, folder: Path) -> str | None:
    if importlib.util.find_spec("transformers") is None:
        return None
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    job.check_ids(theirs.encode(SAMPLE), "transformers")
    logits = load_model(job, folder)(job.sample_ids).logits
    return job.check_logits(logits, "transformers", job.dtype) + " and ids"


def load_model(job: Job, folder: Path) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    # Its grouped products need aligned widths, which is no property of the export.
    options = {"experts_implementation": "eager"} if job.config.use_moe else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **options)


def _stock_form(model: Model) -> tuple[str, Model]:
    config = model[0]
    if config.positions == "learned":
        return "GPT2", as_gpt2(model)
    if config.use_moe and not config.qk_norm:
        shared = max(1, config.shared_experts)
        return "Qwen2Moe", with_zeros(model, qkv_bias=True, shared_experts=shared)
    if config.qkv_bias or config.attention_bias:
        model = with_zeros(model, qkv_bias=True, attention_bias=True)
    return "Qwen3Moe" if config.use_moe else "Qwen3" if config.qk_norm else "Llama", model


def _with_shared_gates(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Qwen2-MoE weighs its shared expert by a sigmoid. At zero that is exactly a half."""
    for name, tensor in tensors:
        if name.endswith("shared_expert.down_proj.weight"):
            yield name.replace(".down_proj", "_gate"), torch.zeros(1, len(tensor))
            tensor = 2 * tensor
        yield name, tensor


def _settings(kind: str, config: ModelConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "architectures": ["GPT2LMHeadModel" if kind == "GPT2" else f"{kind}ForCausalLM"],
        "model_type": kind.replace("Moe", "_moe").lower(),
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_head,
    }
    if kind == "GPT2":
        return settings | {
            "n_embd": config.hidden_size,
            "n_layer": config.num_layers,
            "n_head": config.num_heads,
            "n_inner": config.ffn_width,
            "n_positions": config.max_positions,
            "activation_function": "gelu_new" if config.activation == "gelu" else "relu",
            "layer_norm_epsilon": config.norm_eps,
            "attn_pdrop": 0.0,
            **dict.fromkeys(("resid_pdrop", "embd_pdrop"), config.dropout),
        }
    # RoPE's keys have the older spelling, which every version and engine reads.
    settings |= {
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ffn_width,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_width,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "max_position_embeddings": config.max_positions,
        "rope_theta": config.rope_base,
        "attention_bias": config.attention_bias,
        "mlp_bias": config.ffn_bias,
    }
    if config.rope_scaling:
        settings["rope_scaling"] = {
            "rope_type": "yarn",
            "factor": config.rope_scaling,
            "original_max_position_embeddings": config.rope_original_length,
        }
    if config.use_moe:
        settings |= {
            "num_experts": config.num_experts,
            "num_experts_per_tok": config.experts_per_token,
            "moe_intermediate_size": config.ffn_width,
            "norm_topk_prob": config.routing_is_normalized,
        }
    if kind == "Qwen2Moe":
        settings["shared_expert_intermediate_size"] = config.shared_experts * config.ffn_width
    return settings


def _tokenizer_settings(job: Job) -> dict[str, Any]:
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


def _model_card(job: Job, kind: str) -> str:
    config = job.config
    use = (
        "It comes with its own chat template."
        if job.tokenizer.chat_template
        else "It continues text. A chat template is included, but it was not trained with one."
    )
    return f"""---
library_name: transformers
pipeline_tag: text-generation
tags: [mindtrain]
---

# {job.title}

A {kind} model exported by mindtrain: {count_parameters(config):,} parameters, {config.num_layers} \
layers of width {config.hidden_size}, and a vocabulary of {config.vocab_size:,}. It has been \
trained on up to {config.trained_length or config.max_positions:,} tokens at a time. {use}

```python
from transformers import pipeline

print(pipeline("text-generation", model="PATH_OF_THIS_FOLDER")("Once upon a time"))
```

Before you publish it, add its training data, licence and limits here.
"""
