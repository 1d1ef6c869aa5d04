"""What to tell the user when no setting that leaves the result alone fits the budget."""

import math
from collections.abc import Iterator
from dataclasses import replace

from mindtrain.backends.config import SHARDING_SWITCHES, BackendConfig
from mindtrain.console import format_bytes
from mindtrain.errors import ConfigError, NothingFitsError
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.custom import CustomOptimizer
from mindtrain.planning.host import node_bytes
from mindtrain.planning.plan import Plan
from mindtrain.planning.search import cheapest_way, leanest, ways
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import with_lora
from mindtrain.transforms.storage import with_storage

_SHORTEST_ROW = 128
_LORA_RANK = 16
_PLAIN = {s: getattr(BackendConfig, s) for s in (*SHARDING_SWITCHES, "step_in_backward")}
Changes = Iterator[tuple[str, Plan]]  # flags with their plans, the mildest first


def refusal(
    asked: Plan, budget: int, may_shard: bool, free_host: float, is_pretrained: bool
) -> NothingFitsError:
    plans = [leanest(way) for way in ways(asked, may_shard, free_host)]
    # Tracing them all would be slow. Among equals, the later ones have the least activations.
    lightest = min(reversed(plans), key=lambda plan: plan.floor_bytes)
    least = min(lightest.peak_bytes, plans[-1].peak_bytes)

    def mildest(changes: Changes) -> list[tuple[str, Plan]]:
        for flags, plan in changes:
            if plan.is_possible and (way := cheapest_way(plan, budget, may_shard, free_host)):
                return [(flags, leanest(way))]
        return []

    kinds = _fewer_bits(asked), _offloaded(asked), _shorter(asked), _adapted(asked, is_pretrained)
    found = [cure for changes in kinds for cure in mildest(changes)]
    cures = [f"{flags} ({_needs(plan)})" for flags, plan in (*found, *_on_more(asked, budget))]
    cures.append(f"--memory-budget {math.ceil(least / 2**30 * 10) / 10}GiB, if the device has it")
    unit, advice = "a row", ""
    if rollouts := asked.task.rollouts:
        unit = f"{rollouts.samples_at_a_time(1)} sample(s)"
        advice = (
            "\nTry a smaller --samples-per-pass first, which leaves the result alone too, or else "
            "fewer --max-new-tokens."
        )
    error = NothingFitsError(
        f"Nothing fits {format_bytes(budget)}: with all that leaves the result alone, {unit} at a "
        f"time needs {format_bytes(least)}. These would fit:\n  " + "\n  ".join(cures) + advice
    )
    error.flags = found[0][0] if found else ""
    return error


def _needs(plan: Plan) -> str:
    host = f", and {format_bytes(node_bytes(plan))} of host memory" if node_bytes(plan) else ""
    return format_bytes(plan.peak_bytes) + host


def _fewer_bits(asked: Plan) -> Changes:
    amp = ""
    if asked.world.hardware.is_cuda and asked.settings.precision == "fp32":
        amp, asked = "--precision bf16 ", asked.with_settings(precision="bf16")
        yield amp.strip(), asked
    if asked.model.frozen_base:
        yield from ((amp + flags, plan) for flags, plan in _smaller_bases(asked))
    elif not isinstance(asked.optimizer, CustomOptimizer):
        eight_bit = {"--optimizer adamw8bit": {"name": "adamw8bit"}}
        bf16 = {"--param-dtype bf16": {"param_dtype": "bf16"}}
        for changes in (eight_bit, bf16, bf16 | eight_bit):
            optim = asked.optimizer.config
            for change in changes.values():
                optim = replace(optim, **change)  # type: ignore[arg-type]
            if optim != asked.optimizer.config:
                model = with_storage(asked.model, optim.param_dtype)
                plan = replace(asked, model=model, optimizer=optimizer_spec(optim))
                yield amp + " ".join(changes), plan


def _smaller_bases(asked: Plan) -> Changes:
    if not asked.model.is_quantized:
        yield "--param-dtype bf16", replace(asked, model=with_storage(asked.model, "bf16"))
    for kind in ("int8", "nf4"):
        try:
            model = with_storage(asked.model, "bf16", kind)
        except ConfigError:
            continue
        yield f"--quantize-base {kind}", replace(asked, model=model)


def _adapted(asked: Plan, is_pretrained: bool) -> Changes:
    if is_pretrained and not asked.model.frozen_base and asked.model.reads_stored_weights:
        model = with_lora(with_storage(asked.model, "fp32"), LoraConfig(_LORA_RANK))
        optimizer = optimizer_spec(replace(asked.optimizer.config, param_dtype="fp32"))
        lora = replace(asked, model=model, optimizer=optimizer)
        for flags, plan in _smaller_bases(lora):
            yield f"--lora-rank {_LORA_RANK} {flags}", plan


def _offloaded(asked: Plan) -> Changes:
    """A budget offloads by itself only the built-in GPT, and only where no library shards."""
    is_sharded = asked.world.size > 1 or not asked.backend.config.is_unsharded
    if asked.world.hardware.is_cuda and (is_sharded or not asked.model.has_chained_blocks):
        for what in ("optimizer", "all"):
            flags = f"--backend auto --offload {what}{_undoing(asked, but='offload')}"
            yield flags, _unsharded(asked).with_settings(offload=what)


def _shorter(asked: Plan) -> Changes:
    if rollouts := asked.task.rollouts:
        # Only a trace's key has the objective's settings, so a smaller group cannot be tried.
        prompt = asked.length - rollouts.max_new_tokens
        for length in (prompt >> halvings for halvings in range(1, 7) if prompt > 0):
            if length >= _SHORTEST_ROW:
                yield (
                    f"--max-seq-len {length}",
                    replace(asked, length=asked.length - prompt + length),
                )
        return
    for length in (asked.length >> halvings for halvings in range(1, 7)):
        if length >= _SHORTEST_ROW:
            flag = f"--max-seq-len {length // asked.task.sequences_per_example}"
            yield flag, replace(asked, length=length)


def _on_more(asked: Plan, budget: int) -> list[tuple[str, Plan]]:
    for count in (count for count in (2, 4, 8, 16, 64) if count > asked.world.size):
        world = replace(asked.world, size=count, node_size=count)
        plan = leanest(replace(_unsharded(asked).with_settings(name="fsdp"), world=world))
        if plan.is_possible and plan.fits(budget):
            return [(f"--backend fsdp{_undoing(asked)}, on {count} devices", plan)]
    return []


def _unsharded(plan: Plan) -> Plan:
    return plan.with_settings(name="auto", **_PLAIN)


def _undoing(asked: Plan, but: str = "") -> str:
    given = (s for s, value in _PLAIN.items() if s != but and getattr(asked.settings, s) != value)
    return "".join(f" --{s.replace('_', '-')} {str(_PLAIN[s]).lower()}" for s in given)
