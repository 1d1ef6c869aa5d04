"""From the inputs to a plan: the batch and the budget."""

import math
from dataclasses import replace

from mindtrain.backends.config import BackendConfig
from mindtrain.backends.memory import free_host_memory
from mindtrain.backends.registry import offloading_backend
from mindtrain.backends.world import World
from mindtrain.checkpoint.manifest import Manifest
from mindtrain.config.automatic import DEFAULT_BATCH_SIZE
from mindtrain.config.resume import check_initialisation
from mindtrain.config.schema import Config
from mindtrain.console import format_bytes, say
from mindtrain.data.prepared import PreparedData
from mindtrain.errors import ConfigError
from mindtrain.interop.reading.foreign import say_once
from mindtrain.model.gpt_spec import gpt_spec
from mindtrain.model.spec import ModelSpec
from mindtrain.optim.base import optimizer_spec
from mindtrain.optim.custom import CustomOptimizer
from mindtrain.planning import report
from mindtrain.planning.host import host_shortage
from mindtrain.planning.plan import Plan, StateCopy
from mindtrain.planning.refusal import refusal
from mindtrain.planning.saving import plan_state_copy
from mindtrain.planning.search import fit_budget, usable_budget
from mindtrain.planning.trace import Task
from mindtrain.training.assembly.inputs import Inputs
from mindtrain.training.callbacks.base import CallbackList
from mindtrain.transforms.config import LoraConfig
from mindtrain.transforms.lora import with_lora
from mindtrain.transforms.score_head import with_score_head
from mindtrain.transforms.storage import with_storage


def with_global_batch(config: Config, devices: int, resumed: Manifest | None = None) -> Config:
    """Fixes the global batch. A resumed run keeps its own, unless --global-batch is given."""
    train = config.train
    asked = train.batch_size or DEFAULT_BATCH_SIZE
    groups = config.backend.row_groups(devices)
    implied = asked * (train.grad_accum or 1) * groups
    saved = resumed.settings["train"]["global_batch"] if resumed else None
    rows = train.global_batch or saved or implied
    batch_size = min(asked, math.ceil(rows / groups))
    has_other_devices = resumed is not None and resumed.devices != devices and rows == saved
    overrides_accumulation = train.grad_accum and rows != implied
    if (
        has_other_devices
        or overrides_accumulation
        or batch_size != (train.batch_size or batch_size)
    ):
        say(
            f"Keeping the global batch of {rows} rows: batch size {batch_size}, accumulation "
            f"{math.ceil(rows / (batch_size * groups))}, on {devices} device(s). "
            "--global-batch changes it."
        )
    return config.changed("train", batch_size=batch_size, grad_accum=None, global_batch=rows)


def check_start(config: Config, inputs: Inputs) -> None:
    if inputs.source or not inputs.users_model:  # a user's `build` may load trained weights
        check_initialisation(config, inputs.source, inputs.objective)


def make_plan(config: Config, inputs: Inputs, settings: BackendConfig, world: World) -> Plan:
    """`settings` are the backend's as this machine will run them."""
    assert config.train.global_batch and config.train.batch_size, "with_global_batch comes first"
    lora, optim = config.model.lora, config.optim
    _check_quantization(lora, inputs)
    objective, plain = inputs.objective, _model_spec(config, inputs)
    spec = with_lora(plain, lora)
    spec = with_score_head(spec) if objective.has_score_head else spec
    spec = with_storage(spec, optim.param_dtype, lora.quantize_base if lora.is_enabled else "none")
    sequences = 2 if inputs.kind == "pairs" else 1  # a row holds both sides of its pairs
    length, rollouts = config.data.max_seq_len * sequences, objective.rollouts
    if rollouts:
        length = min(length + rollouts.max_new_tokens, spec.max_positions)
    extras = tuple(
        (name, with_storage(source.spec, optim.param_dtype, lora.quantize_base))
        for name, source in inputs.extra_models.items()
    )
    if objective.needs_reference and not lora.is_enabled:
        extras += (("reference", with_storage(plain, optim.param_dtype)),)
    sizes = tuple(reward.size for reward, _ in inputs.rewards.values() if reward.size)
    if lora.is_enabled:  # Adapters stay in fp32.
        optim = replace(optim, param_dtype="fp32")
    factory = inputs.users_optimizer
    task = Task(inputs.make_objective, inputs.kind != "text", sequences, extras)
    return Plan(
        model=spec,
        optimizer=CustomOptimizer(optim, factory, spec) if factory else optimizer_spec(optim),
        settings=_for_model(spec, config.backend, settings, world),
        world=replace(world, hosts=None),
        length=length,
        global_batch=config.train.global_batch,
        micro_batch=config.train.batch_size,
        task=replace(task, rollouts=rollouts, reward_models=sizes),
        rollout_batch=rollouts.rollout_batch if rollouts else None,
    )


def for_prompts_of(data: PreparedData, plan: Plan) -> Plan:
    assert plan.task.rollouts
    longest = data.longest_example + plan.task.rollouts.max_new_tokens
    return replace(plan, length=min(plan.length, longest))


def for_documents_of(data: PreparedData, plan: Plan) -> Plan:
    """Attention's workspace on a card grows with the number of documents in a row."""
    mean = (len(data.train) + len(data.val)) * data.train.length // max(1, data.sequences)
    length = max(1, min(plan.task.document_length, mean))
    return replace(plan, task=replace(plan.task, document_length=length))


def _for_model(
    spec: ModelSpec, asked: BackendConfig, settings: BackendConfig, world: World
) -> BackendConfig:
    """Amends what was chosen before the model was known."""
    is_narrow = spec.storage != "fp32"
    if is_narrow and (asked.precision, settings.precision) == ("bf16", "fp16"):
        say_once("Weights in bf16 may overflow in fp16, so this run computes in fp32 after all.")
        settings = replace(settings, precision="fp32")
    return offloading_backend(spec, asked, settings, world)


def _check_quantization(lora: LoraConfig, inputs: Inputs) -> None:
    if lora.quantize_base != "none" and not (lora.is_enabled or inputs.extra_models):
        raise ConfigError(
            "--quantize-base is for frozen weights, and this run has none (DPO scores its "
            "reference once, and keeps no copy). Add --lora-rank 16, or use --param-dtype bf16."
        )


def _model_spec(config: Config, inputs: Inputs) -> ModelSpec:
    gpt, spec = config.model.gpt, inputs.users_model
    if spec is None:
        return gpt_spec(gpt)
    if inputs.kind in ("pairs", "labelled") and not spec.packing:
        raise ConfigError(
            "Both sides of a preference pair share a row. If your model keeps sequences apart by "
            "`position_ids`, as those of transformers do, give its ModelSpec packing=True."
        )
    if inputs.kind == "conversations" and config.data.packing and not spec.packing:
        say("Each conversation gets a row of its own, because the ModelSpec has packing=False.")
    return spec.configured(gpt.vocab_size)


def fit_to_budget(
    asked: Config, plan: Plan, free: int, on_this_host: bool = True
) -> tuple[Plan, int | None]:
    """Returns the plan that fits `asked`'s memory budget, if it has one, and that budget."""
    memory, hardware = asked.memory, plan.world.hardware
    budget = usable_budget(memory, asked.backend.deterministic, free, hardware)
    if budget is None:
        return plan, None
    if leaves_batch_size_open(asked) or (
        memory.is_auto and memory.raise_batch_size and hardware.is_cuda
    ):
        plan = plan.with_micro_batch(plan.rows_per_rank)
    limits = budget, asked.backend.name == "auto", free_host_memory() if on_this_host else math.inf
    if (fitted := fit_budget(plan, *limits)) is None:
        raise refusal(plan, *limits, is_pretrained=bool(asked.checkpoint.init_from))
    plan = fitted
    if on_this_host and (shortage := host_shortage(plan, free_host_memory())):
        raise ConfigError(shortage)
    say(
        f"To fit {format_bytes(budget)}: {report.chosen_flags(plan)}. "
        f"The predicted peak is {format_bytes(plan.peak_bytes)}."
    )
    return plan, budget


def leaves_batch_size_open(asked: Config) -> bool:
    return bool(asked.memory.budget) and not (asked.train.batch_size or asked.train.grad_accum)


def state_copy(inputs: Inputs, plan: Plan, steps: range, free_host: int) -> StateCopy:
    config = inputs.config
    has_listeners = bool(CallbackList(inputs.callbacks).listening_to("on_save"))
    budget = config.memory.budget_bytes(free_host)
    return plan_state_copy(plan, config.checkpoint, steps, has_listeners, free_host, budget)
