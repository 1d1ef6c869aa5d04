"""Names the settings that the user has given, and that have no effect.

The rules for a config are all here. A command has those for its own flags in `unused_flags`.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields

from mindtrain.config.names import flag_of
from mindtrain.config.schema import CONFIG_FIELDS, Config
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.objectives.policy_config import PolicyConfig
from mindtrain.transforms.config import LoraConfig

# A rule has a section, its settings or * for all, whether they are unused, and why.
Rule = tuple[str, str, object, str]
_OF_OBJECTIVE = {
    "dpo": "dpo_beta",
    "distill": "distill_temperature teacher_weight",
    "orpo": "orpo_lambda",
    "simpo": "simpo_beta simpo_gamma",
    "kto": "kto_beta desirable_weight undesirable_weight",
    "grpo": "policy_loss skip_flat_groups",
    "ppo": "normalize_rewards gamma gae_lambda value_coef value_clip",
}
_POLICY = " ".join(field.name for field in fields(PolicyConfig))
_OF_PROMPTS = "raw_prompts thinking_share curriculum_paths"
_EVALUATING = "eval_every eval_rows patience tasks task_limit time_limit"
_WITHOUT_KEYS = {".txt", ".md", ".bin", ""}
_BINARY = {".parquet", ".arrow", ".h5", ".hdf5", ".bin"}


@dataclass(frozen=True)
class Situation:
    """What the settings alone do not show. With None, it is not known, and its rules are off."""

    command: str
    kind: str | None = None  # of the data
    endings: Collection[str] | None = None  # of the data's files
    own_parts: Collection[str] = ()  # model, objective or optimizer
    samples: bool = False  # as in reinforcement learning
    device: str | None = None
    devices: int | None = None
    steps: int | None = None
    has_start: bool | None = None  # whether the tokenizer has a token for that
    is_resumed: bool = False
    is_resized: bool = False  # The tokenizer has needed another vocabulary.


def report_unused(config: Config, situation: Situation) -> None:
    left = set(config.named)
    for section, names, is_unused, reason in _rules(config, situation):
        if is_unused and (found := [key for key in _keys(section, names) if key in left]):
            left -= set(found)
            say_unused(found, f": {reason}")
    ignored = (key for rule in _NOT_IN.get(situation.command, ()) for key in _keys(*rule))
    if found := [key for key in ignored if key in left & config.typed]:
        say_unused(found, f" by `{situation.command}`")


def say_unused(keys: Sequence[str], why: str) -> None:
    say(f"{', '.join(map(flag_of, keys))} {'are' if keys[1:] else 'is'} not used{why}.")


def refuse_reinforcement_settings(config: Config) -> None:
    """For a run with another objective, which was most likely left out by mistake."""
    for key in (*_keys("objective", _POLICY), *_keys("data", _OF_PROMPTS)):
        if config.value_of(key) != CONFIG_FIELDS[key].default:
            raise ConfigError(
                f"{flag_of(key)} is for PPO or GRPO, and this run's objective is "
                f"{config.objective.name}. Add --objective grpo, or leave it out."
            )


def _keys(section: str, names: str) -> list[str]:
    if names == "*":
        return [key for key in CONFIG_FIELDS if key.startswith(f"{section}.")]
    return [f"{section}.{name}" for name in names.split()]


# These commands take all of `fit`'s flags, so that one line can serve for each.
_NOT_IN = {
    "plan": (
        ("train", f"seed {_EVALUATING}"),
        ("optim", "min_lr schedule decay_fraction weight_decay beta1 beta2 eps"),
        ("checkpoint", "keep_last keep_best keep_before_decay"),
        ("tracking", "*"),
    ),
    "verify": (
        ("train", f"stop_after {_EVALUATING}"),
        ("checkpoint", "out_dir run_name every interval keep_last keep_best keep_before_decay"),
        ("checkpoint", "background"),
        ("memory", "report"),
        ("tracking", "*"),
    ),
}


def _rules(config: Config, situation: Situation) -> Iterator[Rule]:
    for rules in (_model_rules, _data_rules, _objective_rules, _optimizer_rules, _run_rules):
        yield from rules(config, situation)


def _model_rules(config: Config, situation: Situation) -> Iterator[Rule]:
    model, adapters = config.model, {field.name for field in fields(LoraConfig)}
    of_the_gpt = {key.split(".")[1] for key in _keys("model", "*")} - adapters - {"vocab_size"}
    is_own = "model" in situation.own_parts
    yield "model", " ".join(sorted(of_the_gpt)), is_own, "the model is your own"
    yield "model", "vocab_size", situation.is_resized, "the tokenizer decides the vocabulary"
    of_experts = "num_experts experts_per_token shared_experts normalize_routing balance_weight"
    yield "model", of_experts, not model.use_moe, "there are no experts without --use-moe"
    yield "model", "ffn_ratio", model.ffn_size, "model.ffn_size is set"
    yield "model", "rope_base", model.positions != "rope", "this model's positions are learned"
    yield "model", "rope_type rope_original_length", not model.rope_scaling, "add --rope-scaling"
    is_linear, is_yarn = model.rope_type == "linear", model.rope_type == "yarn"
    yield "model", "rope_fast_turns rope_slow_turns", is_linear, "the stretch is linear"
    yield "model", "rope_attention_factor", not is_yarn, "the stretch is not YaRN's"
    is_trained = config.checkpoint.init_from or situation.is_resumed
    yield "model", "init_std embedding_std zero_init", is_trained, "the weights are not new"
    yield "model", "is_base", not is_trained, "the weights are new"
    yield "model", "lora_train_tokens lora_token_ids", not model.lora_rank, "add --lora-rank"


def _data_rules(config: Config, situation: Situation) -> Iterator[Rule]:
    data, kind = config.data, situation.kind
    yield "data", "val_fraction", data.val_paths, "--val-data is given"
    yield "data", "weights", len(data.weights) == 1, "there is only one path"
    yield "data", "find_duplicates", data.dedup, "--dedup looks for them anyway"
    yield "data", "sample", data.paths, "--data is given"
    yield "data", "curriculum_steps", not data.curriculum_paths, "add --data.curriculum_paths"
    yield "data", "curriculum_paths", not data.curriculum_steps, "data.curriculum_steps is 0"
    yield "data", "columns", kind == "text", "the data is read as text. --text-field names a column"
    yield "data", "packing", kind in ("text", "prompts"), "only conversations are packed"
    is_chat = kind not in (None, "text")
    yield "data", "text_field", is_chat, "the data is not read as text. --columns names its parts"
    yield "data", "add_bos shift_rows", is_chat, "the data is not read as text"
    yield "data", "add_bos", situation.has_start is False, "the tokenizer has no start token"
    yield "data", _OF_PROMPTS, not situation.samples, "add --objective grpo or ppo"
    if endings := set(situation.endings or ()):
        yield "data", "token_dtype", ".bin" not in endings, "the data has no .bin file"
        yield "data", "text_field", endings <= _WITHOUT_KEYS, "these files have no keys or columns"
        yield "data", "encoding", endings <= _BINARY, "these files have an encoding of their own"


def _objective_rules(config: Config, situation: Situation) -> Iterator[Rule]:
    objective = config.objective
    is_own = "objective" in situation.own_parts
    yield "objective", "*", is_own, "the objective is your own"
    for name, settings in _OF_OBJECTIVE.items():
        yield "objective", settings, objective.name != name, f"add --objective {name}"
    yield "objective", _POLICY, not situation.samples, "add --objective grpo or ppo"
    yield "objective", "max_turns", not objective.tools, "add --tools"
    runs_code = objective.tools or any(".py:" in reward for reward in objective.rewards)
    yield "objective", "call_timeout", not runs_code, "no tool or reward function is called"
    is_cispo = objective.name == "grpo" and objective.policy_loss == "cispo"
    yield "objective", "clip", is_cispo, "the cispo loss has only the cap of --clip-high"
    is_single = objective.name == "grpo" and not (
        (objective.rollout_epochs or 1) > 1 or objective.minibatch_size
    )
    yield "objective", "target_kl", is_single, "a step makes only one update. See --rollout-epochs"


def _optimizer_rules(config: Config, situation: Situation) -> Iterator[Rule]:
    optim, of_muon = config.optim, "muon_momentum muon_lr_scale muon_steps"
    is_own = "optimizer" in situation.own_parts
    yield "optim", f"name beta1 beta2 eps {of_muon}", is_own, "the optimizer is your own"
    yield "optim", of_muon, optim.name != "muon", "add --optimizer muon"
    yield "optim", "min_lr", optim.schedule == "constant", "the schedule is constant"
    yield "optim", "decay_fraction", optim.schedule != "wsd", "add --schedule wsd"
    of_tables = "embedding_lr_scale embedding_weight_decay"
    yield "optim", of_tables, config.model.lora_rank, "LoRA leaves the embedding frozen"


def _run_rules(config: Config, situation: Situation) -> Iterator[Rule]:
    train, backend, checkpoint = config.train, config.backend, config.checkpoint
    yield "train", "task_limit", not train.tasks, "add --tasks"
    ends_before = situation.steps and (train.stop_after or 0) > situation.steps
    yield "train", "stop_after", ends_before and not train.train_for, "the run is shorter"
    is_plain = backend.precision == "fp32"
    yield "backend", "force_precision", is_plain, "add --precision"
    is_no_card = situation.device not in (None, "cuda")
    yield "backend", "rank_timeout", situation.devices == 1, "there is only one process"
    can_raise = config.memory.is_auto and not is_no_card
    yield (
        "memory",
        "raise_batch_size",
        not can_raise,
        "only --memory-budget auto on a GPU does that",
    )
    has_folder = checkpoint.out_dir and situation.command == "fit"
    yield "checkpoint", "run_name", has_folder, "the run's folder is given"
    yield "checkpoint", "init_from", situation.is_resumed, "--resume goes on from a checkpoint"
    yield "checkpoint", "keep_before_decay", config.optim.schedule != "wsd", "add --schedule wsd"
    has_none = config.tracking.tracker in ("none", "tensorboard")
    yield "tracking", "experiment", has_none, "add --tracker mlflow or wandb"
