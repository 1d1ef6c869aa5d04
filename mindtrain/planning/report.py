"""A plan as the user reads it."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mindtrain.backends.config import MESH_SWITCHES
from mindtrain.backends.memory import is_out_of_memory
from mindtrain.console import format_bytes, format_duration, format_quantity
from mindtrain.errors import MindtrainError
from mindtrain.optim.config import OPTIMIZERS
from mindtrain.planning.cards import CARDS, UTILISATION, Card
from mindtrain.planning.plan import Plan

_LABELS = {
    "loss_head": "loss head",
    "buffers": "buffers",
    "workspaces": "cuBLAS workspaces",
    "reward_model": "reward model",
    "sampler": "sampler's weights",
    "kv_cache": "KV cache",
}
_SAVINGS = ("offload", "step_in_backward", "offload_activations")
_IF_ANY = ("offloaded", "workspaces")


def describe_model(plan: Plan) -> str:
    spec = plan.model
    total, trained = spec.count_parameters(), spec.count_parameters(trained_only=True)
    text = f"{spec.name}: {total:,} parameters, {spec.describe()}, vocabulary {spec.vocab_size:,}"
    who = "LoRA" if spec.names_with_role("adapter") else "the run"
    text += f", stored in {spec.storage}" if spec.storage != "fp32" else ""
    return text if trained == total else f"{text}; {who} trains {trained:,}"


def describe_kernels(plan: Plan) -> str:
    return ", ".join(f"{op}: {name}" for op, name in plan.backend.kernels.names().items())


def describe_backend(plan: Plan) -> str:
    options = plan.backend.native_options().items()
    lines = (f"{'':<9}{switch}: {text}" for switch, text in options if isinstance(text, str))
    return "\n".join((plan.backend.config.name, *lines))


def chosen_flags(plan: Plan) -> str:
    settings = plan.backend.config
    flags = f"--batch-size {plan.micro_batch} --grad-accum {plan.accumulation}"
    flags += f" --grad-checkpointing {settings.grad_checkpointing}"
    if settings.recompute_layers:
        flags += f" --recompute-layers {settings.recompute_layers}"
    flags += f" --offload {settings.offload}" if settings.offload != "none" else ""
    flags += " --step-in-backward" if settings.step_in_backward else ""
    flags += " --offload-activations" if settings.offload_activations else ""
    flags += f" --rollout-batch {plan.sampled_at_a_time}" if plan.samples else ""
    if settings.name != "single":
        flags += f" --backend {settings.name}"
    flags += "".join(f" --{name.replace('_', '-')} {size}" for name, size in settings.mesh.items())
    return flags + (f" --zero-stage {settings.zero_stage}" if settings.zero_stage else "")


def _phases_table(plan: Plan) -> str:
    training, sampling = plan.phases["training"], plan.phases["sampling"]
    rows = {
        k: (sampling[k], v) for k, v in training.items() if v or sampling[k] or k not in _IF_ANY
    }
    rows["tensors"] = sum(sampling.values()), sum(training.values())
    lines = [
        f"Memory per {plan.world.device.type} device, in {plan.settings.precision}, if every "
        f"sample takes {plan.length:,} tokens with its prompt:",
        f"  {'':<22}{'sampling':>11}{'training':>11}",
        *(
            f"  {_LABELS.get(name, name):<22}" + "".join(f"{format_bytes(v):>11}" for v in sizes)
            for name, sizes in rows.items()
        ),
        f"  {'peak':<22}{format_bytes(plan.peak_bytes):>22}  with the libraries, and fragmentation",
    ]
    if plan.model.has_score_head:
        lines.append(
            f"  The critic is a head of {plan.model.embedding_shape[1]:,} weights on the policy's "
            "layers, and counts with them."
        )
    if plan.model.frozen_base and plan.task.rollouts and plan.task.rollouts.kl_coef:
        lines.append("  The reference is LoRA's base, and takes no memory of its own.")
    return "\n".join(lines)


def itemised(plan: Plan) -> str:
    table = _phases_table(plan) if plan.samples else _peak_table(plan)
    return "\n".join((table, *_beside_the_peak(plan)))


def _peak_table(plan: Plan) -> str:
    cuda = plan.world.device.type == "cuda"
    runtime = "CUDA's context and libraries" if cuda else "Python and libraries"
    sizes = {_LABELS.get(k, k): v for k, v in plan.items.items() if v or k not in _IF_ANY}
    sizes |= {"copy for saving": plan.copy_in_peak} if plan.copy_in_peak else {}
    sizes |= {"allowance": _allowance(plan), "peak": plan.peak_bytes}
    notes = {
        "activations": "modelled from the trace, as if pointwise operators fused"
        if plan.settings.compile
        else "traced",
        "loss head": "traced",
        "buffers": "modelled: for communication, offload and the update"
        if plan.items["buffers"]
        else "",
        "allowance": f"{format_bytes(plan.runtime_bytes)} for {runtime}, "
        "the rest for fragmentation",
    }
    if plan.items["gradients"] < round(plan.footprint.gradients):
        notes["gradients"] = f"so far; {format_bytes(plan.footprint.gradients)} by the update"
    lines = [
        f"Memory per {plan.world.device.type} device at the peak, in {plan.settings.precision}:"
    ]
    lines += [
        f"  {k:<22}{format_bytes(v):>11}  {notes.get(k, '')}".rstrip() for k, v in sizes.items()
    ]
    return "\n".join(lines)


def _beside_the_peak(plan: Plan) -> list[str]:
    lines = []
    if plan.settings.expert_parallel > 1:
        lines.append("  if the router spreads the tokens evenly over the expert ranks")
    if plan.footprint.host and plan.world.device.type == "cuda":
        lines.append(f"  and {format_bytes(plan.footprint.host)} of host memory for each device")
    if (copy := plan.state_copy).why_not:
        lines.append(f"  Training waits for each save: {copy.why_not}.")
    elif copy.size and not plan.copy_in_peak:
        when = "" if copy.from_start else ", from the first save by --checkpoint-interval"
        size = format_bytes(copy.size)
        lines.append(f"  and {size} of host memory for each device's copy for saving{when}")
    return lines


def _allowance(plan: Plan) -> int:
    return plan.peak_bytes - plan.tensor_bytes - plan.copy_in_peak


def modes(plan: Plan) -> dict[str, dict[str, float]]:
    plans = {mode: plan.with_mode(mode) for mode in plan.model.recomputation_modes}
    if plans["none"].backend.config.grad_checkpointing != "none":  # Another switch recomputes.
        return {}
    return {
        mode: {
            "peak_bytes": other.peak_bytes,
            "saved": 1 - other.peak_bytes / plans["none"].peak_bytes,
            "extra_compute": other.traced.flops / plans["none"].traced.flops - 1,
        }
        for mode, other in plans.items()
    }


def modes_table(plan: Plan) -> str:
    if not modes(plan):
        return (
            "Every block is recomputed, whatever --grad-checkpointing says: only its input is kept."
        )
    header = f"{'--grad-checkpointing':<24}{'peak':>11}{'saved':>8}{'extra compute':>15}"
    rows = (
        f"  {mode:<22}{format_bytes(m['peak_bytes']):>11}"
        f"{m['saved']:>8.0%}{m['extra_compute']:>15.0%}"
        for mode, m in modes(plan).items()
    )
    return "\n".join((header, *rows))


def on_card(plan: Plan, card: Card) -> Plan:
    world = dataclasses.replace(plan.world, device=torch.device("cuda"), hardware=card.hardware)
    return dataclasses.replace(plan, world=world)


def seconds_per_step(plan: Plan, card: Card) -> float:
    rate = card.flops(plan.settings.precision) * UTILISATION[plan.settings.compile]
    epochs = (plan.task.rollouts and plan.task.rollouts.rollout_epochs) or 1
    return plan.traced.flops * plan.accumulation * epochs / rate


def cards_table(plan: Plan, steps: int | None) -> str:
    tokens = plan.global_batch * plan.length
    span = format_quantity(steps, "step") if steps else "1B tokens"
    rate = "peak rate in bf16" if plan.settings.precision == "fp8" else "peak rate"
    lines = [
        f"On {plan.world.size} GPU(s) in {plan.settings.precision}, with these settings. "
        "Times are predicted, at "
        f"{UTILISATION[plan.settings.compile]:.0%} of the card's {rate},\n"
        "without communication or offload:"
    ]
    if plan.samples:  # Its time is that of samples whose lengths are not known yet.
        lines = [f"On {plan.world.size} GPU(s) in {plan.settings.precision}, with these settings:"]
    for card in CARDS:
        label, there = f"  {card.name:<9}{card.gibibytes:>3} GB", on_card(plan, card)
        if plan.settings.precision == "fp8" and not card.hardware.has_fp8:
            lines.append(f"{label}  has no fp8")
            continue
        seconds = seconds_per_step(there, card)
        verdict = "fits" if there.peak_bytes <= card.memory else "does not fit"
        line = f"{label}{format_bytes(there.peak_bytes):>12}  {verdict:<13}"
        time = format_duration(seconds * (steps or 1e9 / tokens))
        speed = f"{tokens / seconds:>11,.0f} tokens/s{time:>10} for {span}"
        lines.append(line.rstrip() if plan.samples else line + speed)
    return "\n".join(lines)


@contextmanager
def explaining_out_of_memory(plan: Callable[[], Plan]) -> Iterator[None]:
    """It asks for the plan only then, since a run may have lowered its micro-batch."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise MindtrainError(out_of_memory(plan(), error)) from None


def out_of_memory(plan: Plan, error: RuntimeError) -> str:
    """Explains an allocation that failed all the same, and lists the flags that would help."""
    settings, sharded = plan.backend.config, plan.with_settings(name="fsdp")
    halved = f"--batch-size {plan.micro_batch // 2} --global-batch {plan.global_batch}"
    recomputes_all = settings.grad_checkpointing == "block" and not settings.recompute_layers
    may_shard = plan.world.size > 1 and sharded.is_possible
    is_lora = bool(plan.model.frozen_base)
    helps = {
        "--memory-budget with less than the device has free": plan.is_traceable,
        halved: plan.micro_batch > 1,
        f"--rollout-batch {plan.sampled_at_a_time // 2}": plan.sampled_at_a_time > 1,
        "--grad-checkpointing block": not recomputes_all,
        "--amp": settings.precision == "fp32",
        "--backend fsdp": may_shard and sharded.floor_bytes < plan.floor_bytes,
        "--optimizer adamw8bit": plan.optimizer.name == "adamw",
        "--param-dtype bf16": plan.model.storage == "fp32"
        and (is_lora or plan.optimizer.name in OPTIMIZERS),
        "--quantize-base nf4": is_lora
        and plan.model.reads_stored_weights
        and plan.model.storage != "nf4",
        "--offload-activations": not settings.offload_activations,
        "--backend auto --offload all": settings.offload != "all",
    }
    cause = ". ".join(str(error).split(". ")[:3])
    cures = "; or ".join(cure for cure, would_help in helps.items() if would_help)
    return f"Out of memory: {cause}\n{itemised(plan) if plan.is_traceable else ''}\nTry {cures}."


def as_record(plan: Plan) -> dict[str, Any]:
    settings = plan.backend.config
    return {
        "parameters": plan.model.count_parameters(),
        "peak_bytes": plan.peak_bytes,
        "tensor_bytes": plan.tensor_bytes,
        "host_bytes": plan.host_bytes,
        "items": plan.items | {"state_copy": plan.copy_in_peak, "allowance": _allowance(plan)},
        "device": plan.world.device.type,
        "world_size": plan.world.size,
        "backend": settings.name,
        "precision": settings.precision,
        "global_batch": plan.global_batch,
        "batch_size": plan.micro_batch,
        "grad_accum": plan.accumulation,
        "grad_checkpointing": settings.grad_checkpointing,
        "recompute_layers": settings.recompute_layers,
        "weights": plan.model.storage,
        **{name: getattr(settings, name) for name in (*_SAVINGS, *MESH_SWITCHES)},
        "kernels": plan.backend.kernels.names(),
        "native_options": plan.backend.native_options(),
    } | ({"phases": plan.phases, "rollout_batch": plan.sampled_at_a_time} if plan.samples else {})
