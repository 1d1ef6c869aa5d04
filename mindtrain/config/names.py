"""Every setting's dotted key, and the aliases that users may write instead."""

import re
from dataclasses import dataclass, fields
from typing import Literal

from mindtrain.config.schema import COMPONENT_SECTIONS, SECTIONS
from mindtrain.fields import Field, setting


@dataclass(frozen=True)
class _InputOnly:
    """Users can write these, but no section of a Config has such a field."""

    class_path: str | None = setting(None, "your own class, function or object, as module.Name")
    init_args: tuple[str, ...] = setting((), "its arguments: a mapping, or .init_args.NAME VALUE")
    callbacks: tuple[str, ...] = setting(
        (), "your own callbacks, each a class path or a mapping with class_path and init_args"
    )
    amp: Literal["on", "fp32", "bf16", "fp16", "fp8"] | None = setting(
        None, "mixed precision, in the type that --amp-dtype chooses, or else in bf16"
    )
    use_wandb: Literal["mlflow", "tensorboard", "wandb", "none"] | None = setting(
        None, "the same as --tracker wandb"
    )


COMPONENT_KEYS = (
    *(
        f"{section}.{name}"
        for section in COMPONENT_SECTIONS
        for name in ("class_path", "init_args")
    ),
    "callbacks",
)
CONFIG_FIELDS = {f"{name}.{f.name}": f for name, kind in SECTIONS.items() for f in fields(kind)}
FIELDS: dict[str, Field] = CONFIG_FIELDS | {
    key: _InputOnly.__dataclass_fields__[key.rpartition(".")[2]]
    for key in ("backend.amp", "tracking.use_wandb", *COMPONENT_KEYS)
}

# Users' scripts rely on these: add freely, rename none.
SHORT_NAMES = {
    "model.preset": ("model",),
    "model.vocab_size": ("vocab_size",),
    "model.hidden_size": ("hidden_size",),
    "model.num_layers": ("num_layers", "num_hidden_layers"),
    "model.use_moe": ("use_moe",),
    "model.dropout": ("dropout",),
    "data.paths": ("data", "data_path"),
    "data.val_paths": ("val_data",),
    "data.tokenizer": ("tokenizer",),
    "data.text_field": ("text_field",),
    "data.weights": ("data_weights",),
    "data.encoding": ("encoding",),
    "data.skip_bad_records": ("skip_bad_records",),
    "data.parse_control_tokens": ("parse_control_tokens",),
    "train.time_limit": ("time_limit",),
    "data.max_seq_len": ("max_seq_len",),
    "train.batch_size": ("batch_size",),
    "train.grad_accum": ("grad_accum", "accumulation_steps"),
    "train.global_batch": ("global_batch",),
    "train.steps": ("train_steps",),
    "train.epochs": ("epochs",),
    "train.stop_after": ("stop_after",),
    "train.eval_every": ("eval_every", "eval_steps"),
    "train.seed": ("seed",),
    "train.tasks": ("tasks",),
    "objective.name": ("objective",),
    "objective.dpo_beta": ("dpo_beta",),
    "objective.teacher": ("teacher",),
    "objective.distill_temperature": ("distill_temperature",),
    "objective.teacher_weight": ("teacher_weight",),
    "model.lora_rank": ("lora_rank",),
    "model.lora_alpha": ("lora_alpha",),
    "model.lora_targets": ("lora_targets",),
    "data.packing": ("packing",),
    "optim.name": ("optimizer",),
    "optim.lr": ("lr", "learning_rate"),
    "optim.min_lr": ("min_lr",),
    "optim.warmup_steps": ("warmup_steps",),
    "optim.schedule": ("schedule",),
    "optim.weight_decay": ("weight_decay",),
    "optim.grad_clip": ("grad_clip",),
    "backend.name": ("backend",),
    "backend.zero_stage": ("zero_stage",),
    "backend.offload": ("offload",),
    "backend.hybrid_shard": ("hybrid_shard",),
    "backend.deepspeed_config": ("deepspeed_config",),
    "backend.device": ("device",),
    "backend.precision": ("precision", "amp_dtype", "dtype"),
    "backend.amp": ("amp",),
    "backend.force_precision": ("force_precision",),
    "backend.compile": ("compile", "use_compile"),
    "backend.cuda_graphs": ("cuda_graphs",),
    "backend.deterministic": ("deterministic",),
    "backend.grad_checkpointing": ("grad_checkpointing", "use_checkpoint"),
    "backend.recompute_layers": ("recompute_layers",),
    "backend.recompute_segments": ("recompute_segments",),
    "memory.budget": ("memory_budget",),
    "memory.report": ("report_memory",),
    "checkpoint.out_dir": ("out_dir", "save_dir"),
    "checkpoint.every": ("checkpoint_every", "save_every"),
    "checkpoint.keep_last": ("keep_last",),
    "checkpoint.resume": ("resume", "from_resume"),
    "checkpoint.init_from": ("init_from",),
    "tracking.log_every": ("log_every", "log_interval"),
    "tracking.tracker": ("tracker",),
    "tracking.use_wandb": ("use_wandb",),
}

KEYS = {key: key for key in FIELDS} | {
    name: key for key, names in SHORT_NAMES.items() for name in names
}


def normalise(name: str) -> str:
    name = name.strip().lstrip("-").replace("-", "_").lower()
    return re.sub(r"^optimizer\.", "optim.", name)


def split_argument(name: str) -> tuple[str, str]:
    """Splits `model.init_args.width` into the setting and the argument, which keeps its case."""
    match = re.fullmatch(r"(.+?\.init[-_]args)\.(.+)", name)
    return (match[1], match[2].replace("-", "_")) if match else (name, "")


def takes_mapping(name: str) -> bool:
    """Whether a mapping under this name is its value, and not more settings."""
    key = KEYS.get(normalise(split_argument(name)[0]), "")
    return key.endswith(("deepspeed_config", "init_args", "callbacks"))
