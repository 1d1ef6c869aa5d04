"""DeepSpeed's JSON: generated from the switches, with the user's own keys merged in."""

import json
from collections import Counter
from difflib import get_close_matches
from typing import Any

from mindtrain.backends.base import Job
from mindtrain.backends.config import BackendConfig
from mindtrain.backends.footprint import Sizes
from mindtrain.errors import ConfigError
from mindtrain.model.config import pad_to_tile

Json = dict[str, Any]

# DeepSpeed's default, 500M elements, is a buffer of 2 GB whatever the model.
_LARGEST_BUCKET = 25_000_000
# Stage 3 copies the gradients of one such part of its shard for the update. The default is 4 GB.
_SUB_GROUP = 100_000_000
# Each rank rounds a 16-bit sum once more. On this many, that doubles a gradient's own rounding.
_MOST_RANKS_IN_16_BITS = 8
# It only affects speed, but DeepSpeed then misreports where each weight lies in its flat buffer.
_ROUND_ROBIN = "zero_optimization.round_robin_gradients"

# The switch that owns each generated key, by the start of its path.
_OWNERS = {
    "train_batch_size": "--global-batch",
    "train_micro_batch_size_per_gpu": "--batch-size",
    "gradient_accumulation_steps": "--grad-accum",
    "gradient_clipping": "--grad-clip",
    "bf16": "--precision",
    "fp16": "--precision",
    "zero_optimization.stage": "--zero-stage",
    "zero_optimization.offload": "--offload",
}
# Sections that would do a switch's job behind its back.
_TAKEN_OVER = {
    "optimizer": "--optimizer and --lr",
    "scheduler": "--schedule and --warmup-steps",
    "activation_checkpointing": "--grad-checkpointing",
    "amp": "--precision",
    "torch_autocast": "--precision",
    "bfloat16": "--precision",
    "compile": "--compile",
    "managed_gradient_accumulation": "--grad-accum",
    "zero_optimization.cpu_offload": "--offload",
    "zero_optimization.cpu_offload_param": "--offload",
}


def zero_stage(config: BackendConfig) -> int:
    if config.zero_stage is not None:
        return config.zero_stage
    return 3 if config.offload == "all" else 2


def engine_config(config: BackendConfig, job: Job, ranks: int, cuda: bool) -> Json:
    fixed = _flatten(_from_switches(config, job, ranks))
    merged = _flatten(_tunable(config, job, ranks, cuda)) | fixed
    for key, value in _flatten(json.loads(config.deepspeed_config or "{}")).items():
        if value != "auto":  # as in transformers' configs: left to the trainer
            _check(key, value, fixed)
            merged[key] = value
    if _ROUND_ROBIN in merged:
        merged[_ROUND_ROBIN] = False
    return _nest(merged)


def _from_switches(config: BackendConfig, job: Job, ranks: int) -> Json:
    is_fp16 = config.precision == "fp16"
    return {
        "train_batch_size": job.micro_batch * job.accumulation * ranks,
        "train_micro_batch_size_per_gpu": job.micro_batch,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_clipping": job.optimizer.config.grad_clip,
        "bf16": {
            "enabled": config.precision in ("bf16", "fp8"),
            "check_grad_overflow": True,
            "bf16_master_weights_and_grads": False,
            "bf16_optimizer_states": False,
        },
        # The scale is set before each step, so that it moves as on the other backends.
        "fp16": {"enabled": True, "loss_scale": 1} if is_fp16 else {"enabled": False},
        "prescale_gradients": False,
        "gradient_predivide_factor": 1.0,
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        "zero_allow_untested_optimizer": True,  # `validate` has checked that it works on shards
        "zero_optimization": {
            "stage": zero_stage(config),
            "offload_optimizer": {"device": "none" if config.offload == "none" else "cpu"},
            "offload_param": {"device": "cpu" if config.offload == "all" else "none"},
            "compute_grad_norm": True,
            "memory_efficient_linear": False,  # it patches torch for good: see zero3.py
        },
    }


def _tunable(config: BackendConfig, job: Job, ranks: int, cuda: bool) -> Json:
    sizes = Sizes(job.model)
    bucket = min(_LARGEST_BUCKET, pad_to_tile(sizes.trained // 16))
    if zero_stage(config) < 3:  # a gradient that does not fit stays until the backward pass ends
        bucket = max(bucket, pad_to_tile(sizes.largest_in_block))
    zero: Json = {
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
        "overlap_comm": cuda,
    }
    if zero_stage(config) == 3:  # by default, a model below 1B parameters is never released
        small = job.model.embedding_shape[-1]  # such tensors stay gathered
        gathered: Counter[int | None] = Counter()
        for info in job.model.parameters.values():
            gathered[info.block] += info.shape.numel() if info.shape.numel() > small else 0
        root, block = gathered.pop(None, 0), max(gathered.values(), default=0)
        zero |= {
            "sub_group_size": _SUB_GROUP,
            "stage3_max_reuse_distance": 0,
            "stage3_prefetch_bucket_size": block,
            # Every module that runs prefetches that much again, and so would get further ahead.
            "stage3_max_live_parameters": root + 2 * block,
            "stage3_param_persistence_threshold": small,
        }
    for part in {"none": (), "optimizer": ("optimizer",), "all": ("optimizer", "param")}[
        config.offload
    ]:
        zero[f"offload_{part}"] = {"pin_memory": cuda}
    # Stage 2 all-reduces in every micro-step. The sum over micro-steps is in fp32 all the same.
    narrow = zero_stage(config) == 2 and ranks <= _MOST_RANKS_IN_16_BITS
    computed = "bf16" if config.precision == "fp8" else config.precision
    return {
        "communication_data_type": computed if narrow else "fp32",
        "bf16": {"immediate_grad_update": True},  # or stage 1 keeps 16-bit gradients as well
        "zero_optimization": zero,
    }


def _check(key: str, value: Any, fixed: Json) -> None:
    for section, flag in _TAKEN_OVER.items():
        if f"{key}.".startswith(f"{section}."):
            raise ConfigError(f"--deepspeed-config sets {section}. Remove it, and use {flag}.")
    section, sections = key.split(".")[0], {path.split(".")[0] for path in fixed}
    if section not in sections and (meant := get_close_matches(section, sections, cutoff=0.9)):
        raise ConfigError(f"DeepSpeed would ignore the key {section}. Did you mean {meant[0]}?")
    clashes = [k for k in fixed if f"{k}.".startswith(f"{key}.") or key.startswith(f"{k}.")]
    if clashes and (clashes != [key] or fixed[key] != value):
        owners = [flag for start, flag in _OWNERS.items() if key.startswith(start)]
        cure = (
            f"Remove it, and use {owners[0]}."
            if owners
            else "Remove it: the result depends on this."
        )
        raise ConfigError(
            f"--deepspeed-config sets {key} to {json.dumps(value)}, but this run needs "
            f"{clashes[0]} = {json.dumps(fixed[clashes[0]])}. {cure}"
        )


def _flatten(nested: Json, prefix: str = "") -> Json:
    flat: Json = {}
    for key, value in nested.items():
        flat |= (
            _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat


def _nest(flat: Json) -> Json:
    nested: Json = {}
    for path, value in flat.items():
        *parents, key = path.split(".")
        place = nested
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = value
    return nested
