"""The flags of MiniMind's and train-llm-from-scratch's scripts for GRPO, PPO and tool use."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from mindtrain.config.parser import Settings
from mindtrain.errors import ConfigError
from mindtrain.fields import setting
from mindtrain.objectives.policy_config import parse_reward


@dataclass(frozen=True)
class ReinforcementFlags:
    # MiniMind's
    num_generations: int | None = setting(None, "--group-size", at_least=1)
    max_gen_len: int | None = setting(None, "--max-new-tokens", at_least=1)
    max_total_len: int | None = setting(
        None, "not needed: --max-seq-len and --max-gen-len bound a sample"
    )
    epsilon: float | None = setting(None, "--clip", above=0)
    epsilon_high: float | None = setting(None, "--clip-high; with their grpo loss, unused", above=0)
    clip_epsilon: float | None = setting(None, "--clip", above=0)
    lam: float | None = setting(None, "--gae-lambda", at_least=0, at_most=1)
    cliprange_value: float | None = setting(None, "--objective.value_clip", above=0)
    ppo_update_iters: int | None = setting(None, "--rollout-epochs", at_least=1)
    mini_batch_size: int | None = setting(None, "--minibatch-size", at_least=1)
    early_stop_kl: float | None = setting(None, "--objective.target_kl", above=0)
    critic_learning_rate: float | None = setting(
        None, "not needed: the critic is a head on the policy, and has its rate"
    )
    reward_model_path: str | None = setting(None, "--reward", path=True)
    thinking_ratio: float | None = setting(None, "--data.thinking_share", at_least=0, at_most=1)
    reasoning: bool = setting(False, "adds --reward format")
    debug_mode: bool = setting(False, "not needed: samples.jsonl in the run folder has samples")
    debug_interval: int | None = setting(None, "not needed: samples follow --log-every")
    debug_log_ratio: bool = setting(False, "not needed: the metric logprob_gap has it")
    rollout_engine: str | None = setting(None, "not needed: mindtrain's own engine samples")
    sglang_base_url: str | None = setting(None, "not needed: mindtrain's own engine samples")
    sglang_model_path: str | None = setting(None, "not needed: mindtrain's own engine samples")
    sglang_shared_path: str | None = setting(None, "not needed: mindtrain's own engine samples")
    # train-llm-from-scratch's
    prompt_path: str | None = setting(None, "--data", path=True)
    eval_prompt_path: str | None = setting(None, "--val-data", path=True)
    curriculum_path: str | None = setting(None, "--data.curriculum_paths", path=True)
    curriculum_iters: int | None = setting(None, "--data.curriculum_steps", at_least=0)
    reward_source: Literal["verifier", "rm"] | None = setting(
        None, "--reward gsm8k format=0.2, or else --reward-ckpt's model"
    )
    reward_ckpt: str | None = setting(None, "--reward, with --reward-source rm", path=True)
    iterations: int | None = setting(None, "--train-steps", at_least=1)
    prompts_per_iter: int | None = setting(None, "the prompts of each device in a step", at_least=1)
    rollout_len: int | None = setting(None, "--max-new-tokens", at_least=1)
    grpo_epochs: int | None = setting(None, "--rollout-epochs", at_least=1)
    ppo_epochs: int | None = setting(None, "--rollout-epochs", at_least=1)
    vf_coef: float | None = setting(None, "--objective.value_coef", at_least=0)
    vf_clip: float | None = setting(None, "--objective.value_clip", above=0)
    ent_coef: float | None = setting(None, "--objective.entropy_coef", at_least=0)
    adv_norm: Literal["std", "none"] = setting("std", "--objective.scale_advantages")
    loss_agg: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum-norm"] | None = (
        setting(None, "--policy-loss dapo, grpo or dr_grpo")
    )
    ratio_level: Literal["token", "sequence"] | None = setting(None, "sequence: --policy-loss gspo")
    filter_groups: bool = setting(False, "--objective.skip_flat_groups")


RENAMED = {
    "num_generations": "objective.group_size",
    **dict.fromkeys(("max_gen_len", "rollout_len"), "objective.max_new_tokens"),
    **dict.fromkeys(("epsilon", "clip_epsilon"), "objective.clip"),
    **dict.fromkeys(("cliprange_value", "vf_clip"), "objective.value_clip"),
    **dict.fromkeys(("ppo_update_iters", "grpo_epochs", "ppo_epochs"), "objective.rollout_epochs"),
    "lam": "objective.gae_lambda",
    "mini_batch_size": "objective.minibatch_size",
    "early_stop_kl": "objective.target_kl",
    "thinking_ratio": "data.thinking_share",
    "curriculum_iters": "data.curriculum_steps",
    "iterations": "train.steps",
    "vf_coef": "objective.value_coef",
    "ent_coef": "objective.entropy_coef",
    "filter_groups": "objective.skip_flat_groups",
}
_NAMES = [field.name for field in fields(ReinforcementFlags)]
_MINIMINDS = set(_NAMES[: _NAMES.index("prompt_path")])
_FROM_SCRATCHS = set(_NAMES) - _MINIMINDS - {"vf_coef"}  # Both have that one.
_ALSO_TRLS = {"num_generations", "epsilon", "epsilon_high"}
PPO_FLAGS = (
    *("clip_epsilon", "lam", "cliprange_value", "ppo_update_iters", "mini_batch_size"),
    *("early_stop_kl", "critic_learning_rate", "reward_source", "reward_ckpt", "ppo_epochs"),
    *("vf_coef", "vf_clip", "ent_coef"),
)
GRPO_FLAGS = tuple(name for name in _NAMES if name not in PPO_FLAGS)
_LISTS = {
    "prompt_path": "data.paths",
    "eval_prompt_path": "data.val_paths",
    "curriculum_path": "data.curriculum_paths",
}
_LOSS_OF_MEAN = {
    "token-mean": "dapo",
    "seq-mean-token-mean": "grpo",
    "seq-mean-token-sum-norm": "dr_grpo",
}
# These are the defaults of their scripts, where they are not ours.
_DEFAULTS: dict[tuple[str, str], dict[str, Any]] = {
    ("minimind", "grpo"): {"policy_loss": "cispo", "group_size": 6, "kl_coef": 0.1},
    ("minimind", "ppo"): {"group_size": 1, "value_coef": 0.5, "target_kl": 0.25},
    ("from scratch", "grpo"): {"kl_coef": 0.04, "scale_advantages": True},
    ("from scratch", "ppo"): {
        "group_size": 1,
        "kl_coef": 0.05,
        "value_coef": 0.5,
        "rollout_epochs": 4,
        "minibatch_size": 16,
    },
}


def meaning(
    name: str, value: Any, theirs: dict[str, Any], given: Settings, objective: str | None
) -> Settings | None:
    """Returns None for a flag that is none of these, or that has no counterpart."""
    match name:
        case _ if name in RENAMED:
            return {RENAMED[name]: value}
        case _ if name in _LISTS:
            return {_LISTS[name]: (value,)}
        case "epsilon_high":  # MiniMind's is CISPO's cap, and it is given with either loss.
            is_cap = theirs.get("loss_type") == "grpo" and value >= 1
            return {} if is_cap else {"objective.clip_high": value}
        case "prompts_per_iter" if objective == "ppo":
            return {"train.batch_size": value, "train.grad_accum": 1}
        case "prompts_per_iter":
            return {"train.batch_size": 1, "train.grad_accum": value}
        case "adv_norm":
            return {"objective.scale_advantages": value == "std"}
        case "loss_agg" | "ratio_level":
            is_gspo = theirs.get("ratio_level") == "sequence"
            loss = "gspo" if is_gspo else _LOSS_OF_MEAN[theirs.get("loss_agg", "token-mean")]
            return {"objective.policy_loss": loss}
        case "reward_model_path" | "reward_source" | "reward_ckpt" | "reasoning":
            own = given.get("objective.rewards") or ()
            named = {parse_reward(entry)[0] for entry in own}
            added = [entry for entry in _rewards(theirs) if parse_reward(entry)[0] not in named]
            return {"objective.rewards": (*own, *added)} if added else {}
    return None


def _rewards(theirs: dict[str, Any]) -> tuple[str, ...]:
    if theirs.get("reward_source") == "rm":
        if "reward_ckpt" not in theirs:
            raise ConfigError("--reward_source rm needs the model: --reward_ckpt PATH.")
        return (theirs["reward_ckpt"],)
    if "reward_source" in theirs:
        return "gsm8k", "format=0.2"
    model = theirs.get("reward_model_path") or theirs.get("reward_ckpt")
    is_agent = theirs.get("save_weight") == "agent" or "max_total_len" in theirs
    named = model, "contains" if is_agent else "", "format" if theirs.get("reasoning") else ""
    return tuple(filter(None, named))


def implied_defaults(theirs: dict[str, Any], given: Settings, objective: str) -> Settings:
    """`theirs` shows whose script the command was written for, if anyone's."""
    is_implied = "objective.name" not in given
    # In MiniMind's script, that setting is a cap above 1. In TRL, it is most often a range below.
    is_trls = not is_implied or theirs.get("epsilon_high", 1) < 1
    miniminds = theirs.keys() & (_MINIMINDS - _ALSO_TRLS if is_trls else _MINIMINDS)
    if theirs.keys() & _FROM_SCRATCHS or (is_implied and theirs.keys() & {"sft_ckpt", "out_ckpt"}):
        own = _DEFAULTS["from scratch", objective] | {"rewards": ("gsm8k", "format=0.2")}
        if given.get("objective.policy_loss") != "cispo":
            own["clip"] = own["clip_high"] = given.get("objective.clip") or 0.2
    elif miniminds or (is_implied and "save_weight" in theirs):
        own = _DEFAULTS["minimind", objective] | {"temperature": 0.8, "rewards": _rewards(theirs)}
    else:
        return {}
    return {f"objective.{name}": value for name, value in own.items()}
