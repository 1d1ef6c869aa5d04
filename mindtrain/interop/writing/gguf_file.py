"""A GGUF file for llama.cpp, and the Modelfile that Ollama needs beside it."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import CheckpointError, DataError, require_extra
from mindtrain.interop.families import family_of
from mindtrain.interop.families.family import Family, Model, with_zeros
from mindtrain.interop.families.llama import STACKED_EXPERTS
from mindtrain.interop.layouts import NamedTensors, split_into_parts
from mindtrain.interop.writing.gguf_vocabulary import add_vocabulary, vocabulary_kind
from mindtrain.interop.writing.job import SAMPLE, ExportJob
from mindtrain.model.config import ModelConfig

_CONTENT = "\ufdd0"  # This noncharacter stands for a message's text in a rendered template.


def why_unsupported(job: ExportJob) -> str | None:
    config, (model_type, family) = job.config, family_of(job.config)
    if family.gguf_architecture(config) is None:
        return f"llama.cpp has no architecture for {model_type}"
    if config.activation == "relu":
        return "llama.cpp's GPT-2 and Llama have no ReLU"
    if (config.qk_norm or config.use_moe) and (config.qkv_bias or config.attention_bias):
        return "llama.cpp's models with QK-norm or experts have no attention biases"
    if vocabulary_kind(job.tokenizer) is None:
        return "llama.cpp has no tokenizer that normalises and splits text as this one does"
    return family.why_unsupported(config)


def write(job: ExportJob, path: Path) -> None:
    require_extra("gguf", "--format gguf")
    import gguf

    file = _file(path)
    model: Model = (job.config, job.source.weight)
    _, family = family_of(job.config)
    architecture = family.gguf_architecture(job.config)
    assert architecture is not None
    if architecture == "gpt2":  # llama.cpp requires the same biases as transformers does.
        model = family.for_transformers(model)
    if architecture == "glm4moe":  # It cannot do without a shared expert.
        model = with_zeros(model, shared_experts=max(1, job.config.shared_experts))
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_name(job.title)
    kind = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}[job.dtype]
    writer.add_file_type(gguf.LlamaFileType[("ALL_" if kind == "F32" else "MOSTLY_") + kind])
    _add_settings(writer, model[0], architecture)
    add_vocabulary(writer, job)
    for name, tensor in _tensors(family, architecture, model):
        may_round = tensor.dim() > 1 and not name.endswith(("inp.weight", "position_embd.weight"))
        stored = gguf.GGMLQuantizationType[kind if may_round else "F32"]
        values = gguf.quants.quantize(tensor.contiguous().numpy(), stored)
        writer.add_tensor(name, values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file.with_name("Modelfile").write_text(_modelfile(job, file.name), "utf-8")


def check(job: ExportJob, path: Path) -> str | None:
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


def _tensors(family: Family, architecture: str, model: Model) -> NamedTensors:
    import gguf

    config, weights = model
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_layers)
    # GGUF stacks the experts, and has every matrix in our orientation.
    layout = {
        name: [part._replace(transposed=False) for part in parts]
        for name, parts in family.layout(config, [STACKED_EXPERTS]).items()
    }
    for theirs, tensor in split_into_parts(layout, config, weights):
        stem = theirs.removesuffix(".weight").removesuffix(".bias")
        if stem.endswith(STACKED_EXPERTS):
            gate, tensor = tensor.chunk(2, dim=1)
            yield f"{names[stem.replace('gate_up', 'gate')]}.weight", gate
            stem = stem.replace("gate_up", "up")
        name = names[stem] + (".bias" if theirs.endswith(".bias") else ".weight")
        if "gate_inp" in name and architecture == "glm4moe":
            yield name.replace("ffn_gate_inp.weight", "exp_probs_b.bias"), torch.zeros(len(tensor))
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Its RoPE turns neighbouring pairs, where ours pairs the two halves of a head.
            halves = tensor.unflatten(0, (-1, 2, config.head_width // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        yield name, tensor


def _modelfile(job: ExportJob, file_name: str) -> str:
    template = _go_template(job.chat) if job.tokenizer.chat_template else "{{ .Prompt }}"
    stops = job.chat.stop_ids
    lines = [
        f"FROM {json.dumps('./' + file_name, ensure_ascii=False)}",
        # Without a template here, Ollama looks for one that it knows in the GGUF file.
        *([f'TEMPLATE """{template}"""'] if template and '"""' not in template else []),
        *(f"PARAMETER stop {json.dumps(job.tokenizer.spelling(token))}" for token in stops),
        f"PARAMETER num_ctx {min(8192, job.config.trained_length or job.config.max_positions)}",
    ]
    return "\n".join(lines) + "\n"


def _go_template(chat: ChatTemplate) -> str | None:
    """Ollama's templates are Go's. This derives one from what the Jinja template renders."""

    def render(*roles: str, prompt: bool = False) -> str:
        return chat.render([{"role": role, "content": _CONTENT} for role in roles], prompt=prompt)

    try:
        system, asked, alone = render("system"), render("system", "user"), render("user")
        answered, prompted = render("system", "user", "assistant"), render("user", prompt=True)
    except DataError:
        return None
    user = asked.removeprefix(system)
    if not (answered.startswith(asked) and user != asked and alone.endswith(user)):
        return None

    def go(text: str) -> str:
        return re.sub(r"\{\{", '{{ "{{" }}', text).replace(_CONTENT, "{{ .Content }}")

    return (
        f"{{{{ if not .System }}}}{go(alone.removesuffix(user))}{{{{ end }}}}"
        f'{{{{ range .Messages }}}}{{{{ if eq .Role "system" }}}}{go(system)}'
        f'{{{{ else if eq .Role "assistant" }}}}{go(answered.removeprefix(asked))}'
        f"{{{{ else }}}}{go(user)}{{{{ end }}}}{{{{ end }}}}{go(prompted.removeprefix(alone))}"
    )
