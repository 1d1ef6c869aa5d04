"""The aliases that users may write for a setting's dotted key."""

import re

# Users' scripts rely on both tables: add freely, rename none.
# These settings also go by their own name, without the section.
_WITHOUT_SECTION = {
    "model": "vocab_size hidden_size num_layers use_moe dropout lora_rank lora_alpha lora_targets",
    "data": "tokenizer text_field encoding skip_bad_records parse_control_tokens max_seq_len "
    "packing columns token_dtype chat_template special_tokens",
    "objective": "dpo_beta teacher distill_temperature teacher_weight",
    "train": "batch_size grad_accum global_batch epochs stop_after time_limit eval_every seed "
    "tasks",
    "optim": "lr min_lr warmup_steps schedule weight_decay grad_clip",
    "backend": "zero_stage offload hybrid_shard deepspeed_config device precision amp "
    "force_precision compile cuda_graphs deterministic grad_checkpointing recompute_layers "
    "recompute_segments",
    "checkpoint": "out_dir keep_last resume init_from",
    "tracking": "log_every tracker use_wandb",
}
_OTHER_NAMES = {
    "model.preset": "model",
    "model.num_layers": "num_hidden_layers",
    "data.paths": "data data_path",
    "data.val_paths": "val_data",
    "data.weights": "data_weights",
    "objective.name": "objective",
    "train.grad_accum": "accumulation_steps",
    "train.steps": "train_steps",
    "train.eval_every": "eval_steps",
    "optim.name": "optimizer",
    "optim.lr": "learning_rate",
    "backend.name": "backend",
    "backend.precision": "amp_dtype dtype",
    "backend.compile": "use_compile",
    "backend.grad_checkpointing": "use_checkpoint",
    "memory.budget": "memory_budget",
    "memory.report": "report_memory",
    "checkpoint.out_dir": "save_dir",
    "checkpoint.every": "checkpoint_every save_every",
    "checkpoint.resume": "from_resume",
    "tracking.log_every": "log_interval",
}


def aliases(key: str) -> list[str]:
    section, _, name = key.partition(".")
    own = [name] if name in _WITHOUT_SECTION.get(section, "").split() else []
    return own + _OTHER_NAMES.get(key, "").split()


def normalise(name: str) -> str:
    name = name.strip().lstrip("-").replace("-", "_").lower()
    return re.sub(r"^optimizer\.", "optim.", name)
