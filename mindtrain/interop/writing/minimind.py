"""MiniMind's bare state dict."""

from pathlib import Path

import torch
from torch import Tensor

from mindtrain.backends.devices import DTYPES
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.interop.families.family import RARE_FEATURES
from mindtrain.interop.families.llama import llama_layout
from mindtrain.interop.families.minimind import MINIMIND_SHARED
from mindtrain.interop.layouts import split_into_parts
from mindtrain.interop.reading.foreign import ForeignModel
from mindtrain.interop.reading.state_files import minimind_config
from mindtrain.interop.writing.job import ExportJob
from mindtrain.model.config import ModelConfig
from mindtrain.model.weights import WeightSource

_FIXED = {"positions": "rope", "norm": "rms", "activation": "swiglu", "num_heads": 8}
_FIXED |= dict.fromkeys(("qkv_bias", "attention_bias", "ffn_bias", "head_bias"), False)
_FIXED |= {"tie_head": True, "rope_scaling": None}
_FIXED |= {name: getattr(ModelConfig, name) for name in RARE_FEATURES}


def why_unsupported(job: ExportJob) -> str | None:
    """The file has no config, so it must read back as this very model."""
    config = job.config
    wanted = dict(_FIXED)
    if all(getattr(config, name) == value for name, value in wanted.items()):
        shapes = _state(config, lambda name, shape: torch.empty(shape, device="meta"))
        del shapes["lm_head.weight"]
        try:
            read = minimind_config(shapes)
        except ConfigError as error:
            return str(error)
        routing = ("experts_per_token", "routing_is_normalized", "shared_experts")
        for name in ("norm_eps", "rope_base", *(routing if config.use_moe else ())):
            wanted[name] = getattr(read, name)
        if config.use_moe and config.qk_norm:
            wanted["shared_experts"] = 0
    differences = [
        f"{name} {value}, not {getattr(config, name)}"
        for name, value in wanted.items()
        if getattr(config, name) != value
    ]
    return f"MiniMind has {'; '.join(differences)}" if differences else None


def write(job: ExportJob, path: Path) -> None:
    dtype = DTYPES[job.precision or "fp16"]
    state = _state(job.config, lambda name, shape: job.source.weight(name, shape).to(dtype))
    with _file(job, path).open("wb") as file:  # Given a path, torch does not say why a write fails.
        torch.save(state, file)
    if path.is_dir():
        job.tokenizer.save(path)
    else:
        say(
            "A .pth file holds no tokenizer, and MiniMind's scripts read the one in model/. If "
            "this model has another, give --out a folder and --format minimind, which write it too."
        )


@torch.no_grad()
def check(job: ExportJob, path: Path) -> str:
    state = torch.load(_file(job, path), weights_only=True)
    config = minimind_config(state)
    layout = llama_layout(config, MINIMIND_SHARED)
    logits = ForeignModel(str(path), config, layout, state, None).model()(job.sample_ids)
    return job.check_logits(logits, "the file, read back,", DTYPES[job.precision or "fp16"])


def _file(job: ExportJob, path: Path) -> Path:
    stage = "full_sft" if job.is_chat_model else "pretrain"
    name = f"{stage}_{job.config.hidden_size}{'_moe' if job.config.use_moe else ''}.pth"
    return path / name if path.is_dir() else path


def _state(config: ModelConfig, weights: WeightSource) -> dict[str, Tensor]:
    state = dict(split_into_parts(llama_layout(config, MINIMIND_SHARED), config, weights))
    return state | {"lm_head.weight": state["model.embed_tokens.weight"]}
