"""GGUF, for llama.cpp and Ollama."""

import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mindtrain.errors import CheckpointError, require_extra
from mindtrain.interop.layouts import make_layout, split_into_parts
from mindtrain.interop.writing.families import Model, as_gpt2, why_not_stock, with_zeros
from mindtrain.interop.writing.gguf_vocabulary import add_vocabulary, vocabulary_kind
from mindtrain.interop.writing.job import SAMPLE, Job
from mindtrain.interop.writing.modelfile import modelfile
from mindtrain.model.config import ModelConfig

FILE_ENDING = ".gguf"
_ROOT = {
    "embedding": "token_embd.weight",
    "positions": "position_embd.weight",
    "head": "output.weight",
    "norm.weight": "output_norm.weight",
    "norm.bias": "output_norm.bias",
}
_BLOCK = {
    "attention.norm": ["attn_norm"],
    "attention.qkv": ["attn_q", "attn_k", "attn_v"],
    "attention.q_norm": ["attn_q_norm"],
    "attention.k_norm": ["attn_k_norm"],
    "attention.out": ["attn_output"],
    "ffn.norm": ["ffn_norm"],
    "ffn.mlp.up": ["ffn_gate", "ffn_up"],
    "ffn.mlp.down": ["ffn_down"],
    "ffn.router": ["ffn_gate_inp"],
    "ffn.up": ["ffn_gate_up_exps"],
    "ffn.down": ["ffn_down_exps"],
    "ffn.shared.up": ["ffn_gate_shexp", "ffn_up_shexp"],
    "ffn.shared.down": ["ffn_down_shexp"],
}
_OWN_NAMES = {
    "gpt2": {"attention.qkv": ["attn_qkv"], "ffn.mlp.up": ["ffn_up"]},
    "glm4moe": {"ffn.norm": ["post_attention_norm"]},
}


def obstacle(job: Job) -> str | None:
    config = job.config
    if config.activation == "relu":
        return "llama.cpp's GPT-2 and Llama have no ReLU"
    if (config.qk_norm or config.use_moe) and (config.qkv_bias or config.attention_bias):
        return "llama.cpp's models with QK-norm or experts have no attention biases"
    if vocabulary_kind(job.tokenizer) is None:
        return "llama.cpp has no tokenizer that normalises and splits text as this one does"
    return why_not_stock(config)


def write(job: Job, path: Path) -> None:
    require_extra("gguf", "--format gguf")
    import gguf

    file = _file(path)
    architecture, (config, weights) = _stock_form((job.config, job.source.weight))
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_name(job.title)
    kind = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[job.dtype]
    writer.add_file_type(gguf.LlamaFileType[("ALL_" if kind == "F32" else "MOSTLY_") + kind])
    _add_settings(writer, config, architecture)
    add_vocabulary(writer, job)
    for name, tensor in _tensors(architecture, (config, weights)):
        narrow = tensor.dim() > 1 and not name.endswith(("inp.weight", "position_embd.weight"))
        stored = gguf.GGMLQuantizationType[kind if narrow else "F32"]
        values = gguf.quants.quantize(tensor.contiguous().numpy(), stored)
        writer.add_tensor(name, values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file.with_name("Modelfile").write_text(modelfile(job, file.name), "utf-8")


def check(job: Job, path: Path) -> str | None:
    if not (shutil.which("llama-tokenize") and shutil.which("llama-completion")):
        return None
    model = ["--model", str(_file(path)), "--no-escape"]
    ids = _run("llama-tokenize", *model, "--ids", "--log-disable", "--prompt", SAMPLE)
    job.check_ids(json.loads(ids.splitlines()[-1]), "llama.cpp")
    _run("llama-completion", *model, "-no-cnv", "--ctx-size", "256", "-n", "2", "--prompt", "The")
    return "llama.cpp runs it, and gives the same ids"


def _run(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, stdin=subprocess.DEVNULL, check=False)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        cause = next((line for line in lines if "error" in line.lower()), "no reason given")
        raise CheckpointError(f"{words[0]} fails on the export ({cause}), so it was not kept.")
    return done.stdout.decode(errors="replace")


def _file(path: Path) -> Path:
    return path / "model.gguf" if path.is_dir() else path


def _stock_form(model: Model) -> tuple[str, Model]:
    config = model[0]
    if config.positions == "learned":
        return "gpt2", as_gpt2(model)
    if not config.use_moe:
        return "qwen3" if config.qk_norm else "llama", model
    if config.routing_is_normalized and not config.shared_experts:
        return "qwen3moe" if config.qk_norm else "llama", model
    # The one architecture there whose QK-norm and renormalisation are both optional.
    return "glm4moe", with_zeros(model, shared_experts=max(1, config.shared_experts))


def _add_settings(writer: Any, config: ModelConfig, architecture: str) -> None:
    import gguf

    writer.add_context_length(config.max_positions)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_layers)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.kv_heads)
    if architecture == "gpt2":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_base)
    if config.rope_scaling:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(config.rope_scaling)
        writer.add_rope_scaling_orig_ctx_len(config.rope_original_length)
    if config.use_moe:
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.experts_per_token)
        writer.add_expert_feed_forward_length(config.ffn_width)
    if architecture == "glm4moe":
        writer.add_expert_shared_count(config.shared_experts)
        writer.add_leading_dense_block_count(0)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SOFTMAX)
        writer.add_expert_weights_scale(1.0)
        writer.add_expert_weights_norm(config.routing_is_normalized)


def _tensors(architecture: str, model: Model) -> Iterator[tuple[str, Tensor]]:
    config, weights = model
    layout = make_layout(config, _ROOT, "blk.", _BLOCK | _OWN_NAMES.get(architecture, {}))
    for name, tensor in split_into_parts(layout, config, weights):
        if "_exps" in name:
            tensor = tensor.unflatten(0, (config.num_experts, -1))
        if "gate_up" in name:
            yield name.replace("gate_up", "gate"), tensor[:, : config.ffn_width]
            name, tensor = name.replace("gate_up", "up"), tensor[:, config.ffn_width :]
        if "gate_inp" in name and architecture == "glm4moe":
            yield name.replace("ffn_gate_inp.weight", "exp_probs_b.bias"), torch.zeros(len(tensor))
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Its RoPE turns neighbouring pairs, where ours pairs the two halves of a head.
            halves = tensor.unflatten(0, (-1, 2, config.head_width // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        yield name, tensor
