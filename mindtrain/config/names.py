"""The aliases that users may write for a setting's dotted key, and what to say of other names."""

import re
from collections.abc import Mapping

from mindtrain.errors import correct_typo

# Users' scripts rely on both tables: add freely, rename none.
# These settings also go by their own name, without the section.
_WITHOUT_SECTION = {
    "model": "vocab_size hidden_size num_layers use_moe dropout lora_rank lora_alpha lora_targets "
    "rope_scaling quantize_base depth",
    "data": "tokenizer text_field encoding skip_bad_records parse_control_tokens max_seq_len "
    "packing columns token_dtype chat_template special_tokens dedup raw_prompts",
    "objective": "dpo_beta teacher distill_temperature teacher_weight simpo_beta kto_beta "
    "group_size max_new_tokens top_p tools max_turns call_timeout rollout_batch policy_loss "
    "kl_coef clip clip_high rollout_epochs minibatch_size gamma gae_lambda samples_per_pass",
    "train": "batch_size grad_accum global_batch epochs stop_after time_limit eval_every seed "
    "tasks train_for",
    "optim": "lr min_lr warmup_steps schedule weight_decay grad_clip param_dtype",
    "backend": "zero_stage offload hybrid_shard deepspeed_config device precision amp "
    "force_precision compile cuda_graphs deterministic grad_checkpointing recompute_layers "
    "recompute_segments context_parallel tensor_parallel expert_parallel rank_timeout "
    "step_in_backward offload_activations",
    "checkpoint": "out_dir keep_last keep_best keep_before_decay resume init_from",
    "tracking": "log_every tracker use_wandb",
}
_OTHER_NAMES = {
    "model.preset": "model",
    "model.hidden_size": "student_hidden_size",
    "model.num_layers": "num_hidden_layers student_num_layers",
    "model.use_moe": "student_use_moe",
    "data.paths": "data data_path",
    "data.val_paths": "val_data dev_path test_path",
    "data.max_seq_len": "max_len",
    "data.weights": "data_weights",
    "objective.name": "objective",
    "objective.rewards": "reward",
    "train.grad_accum": "accumulation_steps",
    "train.steps": "train_steps steps",
    "train.patience": "early_stopping",
    "train.eval_every": "eval_steps",
    "optim.name": "optimizer",
    "optim.lr": "learning_rate",
    "optim.schedule": "lr_schedule",
    "backend.name": "backend",
    "backend.precision": "amp_dtype dtype",
    "backend.compile": "use_compile",
    "backend.grad_checkpointing": "use_checkpoint",
    "memory.budget": "memory_budget",
    "memory.report": "report_memory",
    "checkpoint.out_dir": "checkpoint_dir",
    "checkpoint.every": "checkpoint_every save_every save_interval",
    "checkpoint.interval": "checkpoint_interval",
    "checkpoint.new_paths": "new_data",
    "checkpoint.resume": "from_resume",
    "tracking.log_every": "log_interval",
    "tracking.experiment": "wandb_project",
    "compat.from_weight": "from_student_weight",
    "compat.out_ckpt": "out_path",
    # These are the commands' own flags.
    "checkpoint": "ckpt model_path",
    "prompt": "input_text",
    "think": "open_thinking",
    "dtype": "quantize",
}
# What other trainers call our settings. These names are only suggested, not accepted.
_NAMES_ELSEWHERE = {
    "hidden_size": "dim d_model",
    "num_layers": "n_layer n_layers",
    "lora_rank": "lora_r",
    "quantize_base": "qlora quantize quantization_bit load_in_4bit load_in_8bit",
    "step_in_backward": "optimizer_in_bwd",
    "offload_activations": "enable_activation_offloading activation_offloading",
    "data": "dataset train_data train_file",
    "val_data": "val_path eval_data validation_file",
    "max_seq_len": "block_size seq_len seq_length max_length cutoff_len",
    "batch_size": "micro_batch_size per_device_train_batch_size",
    "grad_accum": "gradient_accumulation gradient_accumulation_steps grad_accum_steps",
    "train_steps": "max_iters num_steps total_steps",
    "epochs": "num_epochs max_epochs num_train_epochs",
    "eval_every": "eval_interval",
    "lr": "max_lr",
    "warmup_steps": "warmup warmup_iters",
    "schedule": "lr_scheduler lr_scheduler_type",
    "grad_clip": "max_grad_norm",
    "grad_checkpointing": "gradient_checkpointing",
    "context_parallel": "cp context_parallel_size context_parallel_degree sequence_parallel_size",
    "tensor_parallel": "tp tensor_parallel_size tensor_parallel_degree tensor_model_parallel_size",
    "expert_parallel": "ep expert_parallel_size expert_parallel_degree expert_model_parallel_size",
    "out_dir": "output_dir",
    "checkpoint_every": "save_steps",
    "keep_last": "save_total_limit",
    "resume": "resume_from resume_from_checkpoint",
    "init_from": "model_name_or_path",
    "log_every": "logging_steps",
    "early_stopping": "patience early_stopping_patience",
    "max_new_tokens": "max_tokens max_completion_length",
    "reward": "reward_funcs reward_model",
    "rollout_epochs": "num_iterations num_ppo_epochs",
}
# Without their section, these could mean anything.
_VAGUE = ("name", "every", "interval", "weights", "paths", "report", "background")


def aliases(key: str) -> list[str]:
    section, _, name = key.partition(".")
    has_own = section == "compat" or name in _WITHOUT_SECTION.get(section, "").split()
    own = [name] if has_own else []
    return own + _OTHER_NAMES.get(key, "").split()


def flag_of(key: str) -> str:
    """Returns the flag by which the manual knows this setting."""
    name = next(iter(aliases(key)), key) if "." in key else key
    return "--" + (name if "." in name else name.replace("_", "-"))


def normalise(name: str) -> str:
    name = name.strip().lstrip("-").replace("-", "_").lower()
    return re.sub(r"^optimizer\.", "optim.", name)


def intended_name(name: str, keys: Mapping[str, str]) -> str | None:
    """Finds the name that means what this unknown one does. `keys` has each known name's key."""
    own = {known: known for known in keys if not known.startswith("compat.")}
    leaves = {known.partition(".")[2]: known for known in own if "." in known}
    meanings = {leaf: key for leaf, key in leaves.items() if leaf not in _VAGUE}
    for ours in _NAMES_ELSEWHERE.keys() & own:
        meanings |= dict.fromkeys(_NAMES_ELSEWHERE[ours].split(), ours)
    meanings |= own
    if meant := correct_typo(name, meanings):
        return meanings[meant]
    # Under the wrong section, `lr` is still the rate, but `eps` may be any epsilon.
    section, _, leaf = name.partition(".")
    is_clear = leaf in leaves and (leaf in own or "_" in leaf)
    return leaves[leaf] if is_clear and any(key.startswith(f"{section}.") for key in own) else None
