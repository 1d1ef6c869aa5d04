"""A GGUF file for llama.cpp, and the Modelfile that Ollama needs beside it."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from mindtrain.console import say
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import CheckpointError, DataError, require_extra
from mindtrain.interop.families import family_of
from mindtrain.interop.families.family import Family, Model, with_zeros
from mindtrain.interop.families.gemma import global_period
from mindtrain.interop.families.llama import STACKED_EXPERTS
from mindtrain.interop.layouts import NamedTensors, Part, split_into_parts
from mindtrain.interop.writing.gguf_vocabulary import add_vocabulary, vocabulary_kind
from mindtrain.interop.writing.job import SAMPLE, ExportJob
from mindtrain.model.config import USUAL_TURNS, ModelConfig
from mindtrain.model.gpt import stretched_share

_CONTENT = "\ufdd0"  # This noncharacter stands for a message's text in a rendered template.
_KINDS = {"fp32": "F32", "fp16": "F16", "bf16": "BF16", "q8_0": "Q8_0", "q4_0": "Q4_0"}
_BLOCK = 32  # weights of a row that share a scale


def why_unsupported(job: ExportJob) -> str | None:
    config, (model_type, family) = job.config, family_of(job.config)
    if (architecture := family.gguf_architecture(config)) is None:
        return f"llama.cpp has no architecture for {model_type}"
    if config.activation == "relu":
        return "llama.cpp's GPT-2 and Llama have no ReLU"
    if (config.qk_norm or config.use_moe) and (config.qkv_bias or config.attention_bias):
        return "llama.cpp's models with QK-norm or experts have no attention biases"
    if config.rope_scaling and config.rope_type == "llama3" and architecture != "llama":
        return f"llama.cpp's {architecture} has no llama3 scaling of RoPE"
    if config.rope_type == "yarn" and config.rope_turns != USUAL_TURNS["yarn"]:
        return "llama.cpp reads no beta_fast and beta_slow for YaRN from the file"
    if vocabulary_kind(job.tokenizer) is None:
        return "llama.cpp has no tokenizer that normalises and splits text as this one does"
    return family.why_unsupported(config) or family.why_not_in_llama_cpp(config)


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
    if (context := _context_length(job.config, architecture)) < job.config.max_positions:
        say(
            f"llama.cpp's {architecture} has no sliding window, so the file's context is the "
            f"window's {context:,} tokens. Past that, it would not be the same model."
        )
    if job.tokenizer.chat_template and not job.is_chat_model:
        say(
            "This is a base model, so the file does not get its tokenizer's chat template. If it "
            "does chat, name the template with --chat-template."
        )
    writer = gguf.GGUFWriter(file, architecture)
    writer.add_name(job.title)
    kind = _KINDS[job.precision or "fp32"]
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(gguf.LlamaFileType[("ALL_" if kind == "F32" else "MOSTLY_") + kind])
    _add_settings(writer, model[0], architecture)
    add_vocabulary(writer, job)
    unquantized = 0
    for name, tensor in _tensors(family, architecture, model):
        stored = gguf.GGMLQuantizationType[own := _kind_of(name, tensor, kind)]
        unquantized += own == "F16" and kind != "F16"
        values = gguf.quants.quantize(tensor.contiguous().numpy(), stored)
        writer.add_tensor(name, values, raw_dtype=stored)
    if unquantized:
        say(f"{unquantized:,} matrices stay in fp16, as their width is no multiple of {_BLOCK}.")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    file.with_name("Modelfile").write_text(_modelfile(job, file.name, context), "utf-8")


def _kind_of(name: str, tensor: torch.Tensor, kind: str) -> str:
    if tensor.dim() < 2 or name.endswith(("inp.weight", "position_embd.weight")):
        return "F32"
    if not kind.startswith("Q"):
        return kind
    if tensor.shape[-1] % _BLOCK:
        return "F16"
    # As in llama.cpp's own Q4_0, the head keeps more bits. The embedding is often the head too.
    return "Q8_0" if name in ("token_embd.weight", "output.weight") else kind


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


def _context_length(config: ModelConfig, architecture: str) -> int:
    window = None if architecture == "gemma3" else config.sliding_window
    return min(config.max_positions, window or config.max_positions)


def _add_settings(writer: Any, config: ModelConfig, architecture: str) -> None:
    import gguf

    writer.add_context_length(_context_length(config, architecture))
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
    if config.rope_scaling and config.rope_type != "llama3":  # That one is a tensor.
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope_type))
        writer.add_rope_scaling_factor(config.rope_scaling)
        writer.add_rope_scaling_orig_ctx_len(config.rope_original_length)
        if config.rope_type == "yarn" and config.rope_attention_factor:
            usual = 1 + 0.1 * math.log(config.rope_scaling)
            writer.add_rope_scaling_attn_factors(config.rope_attention_factor / usual)
    if architecture == "gemma3" and config.sliding_window:
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(global_period(config))
        writer.add_rope_freq_base_swa(config.local_rope_base or config.rope_base)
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
    if config.rope_scaling and config.rope_type == "llama3":  # It divides each frequency by these.
        share = stretched_share(torch.arange(config.head_width // 2).float(), config)
        yield "rope_freqs.weight", 1 / (1 - share + share / config.rope_scaling)
    # GGUF stacks the experts, and has every tensor with our orientation and values.
    layout = {
        name: [Part(part.name, part.shape) for part in parts]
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
        if "attn_q_norm" in name and architecture == "gemma3":
            tensor = tensor * (config.score_scale * math.sqrt(_gemma_score_divisor(config)))
        if architecture in ("llama", "smollm3") and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Its RoPE turns neighbouring pairs, where ours pairs the two halves of a head.
            halves = tensor.unflatten(0, (-1, 2, config.head_width // 2))
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        yield name, tensor


def _gemma_score_divisor(config: ModelConfig) -> int:
    """llama.cpp reads none from the file. It knows the 27B model by its number of layers."""
    return config.hidden_size // config.num_heads if config.num_layers == 62 else config.head_width


def _modelfile(job: ExportJob, file_name: str, context: int) -> str:
    template = _go_template(job.chat) if job.is_chat_model else "{{ .Prompt }}"
    stops = job.chat.stop_ids
    lines = [
        f"FROM {json.dumps('./' + file_name, ensure_ascii=False)}",
        # Without a template here, Ollama looks for one that it knows in the GGUF file.
        *([f'TEMPLATE """{template}"""'] if template and '"""' not in template else []),
        *(f"PARAMETER stop {json.dumps(job.tokenizer.spelling(token))}" for token in stops),
        f"PARAMETER num_ctx {min(8192, context, job.config.reach)}",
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
