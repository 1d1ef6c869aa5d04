"""Translates the flags of MiniMind and train-llm-from-scratch that are more than aliases."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from mindtrain.config import compat_rl
from mindtrain.config.compat_rl import ReinforcementFlags
from mindtrain.config.named_weights import (
    RUNS,
    checkout_tokenizer,
    find_weights,
    tokenizer_for,
    weights_name,
)
from mindtrain.config.parser import Settings
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.fields import choices, setting
from mindtrain.model.presets import preset_settings
from mindtrain.objectives.config import REINFORCEMENT
from mindtrain.objectives.policy_config import PolicyConfig

_GPT2_TOKENIZER = "openai-community/gpt2"


@dataclass(frozen=True)
class _Flags:
    save_dir: str | None = setting(
        None, "the run folder; with --save-weight or --lora-name, its parent", path=True
    )
    save_weight: str | None = setting(None, "train into SAVE_DIR/NAME_WIDTH")
    lora_name: str | None = setting(None, "the same, with LoRA of rank 16 and SFT")
    from_weight: str | None = setting(None, "start from NAME_WIDTH, a run or a .pth; or none")
    from_teacher_weight: str | None = setting(None, "distil from this one, found the same way")
    teacher_hidden_size: int | None = setting(None, "the WIDTH in the teacher's name", at_least=1)
    teacher_use_moe: bool = setting(False, "the teacher's name ends in _moe")
    teacher_num_layers: int | None = setting(None, "not needed: the teacher's weights show it")
    alpha: float | None = setting(None, "1 minus --teacher-weight", at_least=0, at_most=1)
    temperature: float | None = setting(
        None, "--distill-temperature, or that of GRPO's and PPO's samples", above=0
    )
    beta: float | None = setting(
        None, "--dpo-beta, its like in SimPO and KTO, or GRPO's --kl-coef", at_least=0
    )
    num_workers: int | None = setting(None, "not needed: rows are read from mapped token files")
    n_embed: int | None = setting(None, "--hidden-size, of gpt-406m", at_least=1)
    n_head: int | None = setting(None, "--model.num_heads, of gpt-406m", at_least=1)
    n_blocks: int | None = setting(None, "--num-layers, of gpt-406m", at_least=1)
    arch: str | None = setting(None, "must be classic, which is --model gpt-406m")
    context_length: int | None = setting(
        None, "--max-seq-len, and a new model's learned positions", at_least=2
    )
    max_steps: int | None = setting(None, "--train-steps, winning over --epochs; -1: no limit")
    eval_iters: int | None = setting(None, "held-out batches to use", at_least=1)
    train_path: str | None = setting(None, "--data; a .h5 file has GPT-2's tokens", path=True)
    pref_path: str | None = setting(None, "--data, with preferences", path=True)
    pretrained_ckpt: str | None = setting(None, "--init-from, with SFT", path=True)
    sft_ckpt: str | None = setting(None, "--init-from, with preferences or rewards", path=True)
    loss_type: str | None = setting(None, "--objective, or GRPO's --policy-loss")
    out_ckpt: str | None = setting(None, "the run folder, even if it ends in .pt", path=True)
    ckpt_dir: str | None = setting(None, "the run folder, if nothing else names it", path=True)
    log_dir: str | None = setting(None, "not needed: metrics.jsonl is in the run folder")
    orpo_lambda: float | None = setting(None, "--objective.orpo_lambda", above=0)
    simpo_gamma: float | None = setting(None, "--objective.simpo_gamma", at_least=0)
    label_smoothing: float | None = setting(None, "must be 0")
    lora_dropout: float | None = setting(None, "must be 0")


COMPAT_FIELDS = {
    f"compat.{field.name}": field for field in (*fields(_Flags), *fields(ReinforcementFlags))
}
_RENAMED = {
    "n_embed": "model.hidden_size",
    "n_head": "model.num_heads",
    "n_blocks": "model.num_layers",
    "pretrained_ckpt": "checkpoint.init_from",
    "sft_ckpt": "checkpoint.init_from",
}
_CLEARED_BY_NONE = {
    "compat.from_weight": "checkpoint.init_from",
    "compat.save_dir": "checkpoint.out_dir",
}
# Each objective has a script of its own there, so its flags show which is meant. The first wins.
_FLAGS_OF_OBJECTIVE = {
    "distill": ("from_teacher_weight", "teacher_hidden_size", "teacher_use_moe"),
    "ppo": compat_rl.PPO_FLAGS,
    "grpo": compat_rl.GRPO_FLAGS,
    "dpo": ("pref_path", "sft_ckpt", "beta"),
    "sft": ("pretrained_ckpt", "lora_name"),
}
STAGES = ("sft", "dpo", "reward", "grpo", "ppo")  # train-llm-from-scratch's files have these names.
# These scripts' flags are partly others', so only the name of what they save tells them apart.
_LATE_STAGES = {
    "reward": "reward",
    "grpo": "grpo",
    "agent": "grpo",
    "ppo": "ppo",
    "ppo_actor": "ppo",
}
_OBJECTIVE_OF_STAGE = {"sft": "sft", "full_sft": "sft", "dpo": "dpo"}
_PREFERENCE_LOSSES = ("dpo", "orpo", "simpo", "kto")
_POLICY_LOSSES = choices(PolicyConfig.__dataclass_fields__["policy_loss"])
_ONLY_VALUE = {"arch": "classic", "label_smoothing": 0, "lora_dropout": 0}
# These mean a setting of each of these objectives, and nothing to the others.
_BY_OBJECTIVE = {
    "beta": {"dpo": "dpo_beta", "simpo": "simpo_beta", "kto": "kto_beta"}
    | dict.fromkeys(REINFORCEMENT, "kl_coef"),
    "temperature": {"distill": "distill_temperature"} | dict.fromkeys(REINFORCEMENT, "temperature"),
    "alpha": {"distill": "teacher_weight"},
    "orpo_lambda": {"orpo": "orpo_lambda"},
    "simpo_gamma": {"simpo": "simpo_gamma"},
}


def translate(file: Settings, flags: Settings) -> tuple[Settings, Settings, Settings]:
    """Returns the defaults that their flags imply, and then both sources in our keys alone."""
    theirs = {
        key.removeprefix("compat."): value
        for key, value in (file | flags).items()
        if key in COMPAT_FIELDS and value is not None
    }
    file = {key: value for key, value in file.items() if key not in COMPAT_FIELDS.keys() & flags}
    for name, only in _ONLY_VALUE.items():
        if theirs.get(name, only) != only:
            raise ConfigError(
                f"mindtrain does not support {name} {theirs[name]!s:.80}. Use --{name} {only}."
            )
    if theirs.get("loss_type", "dpo") not in (*_PREFERENCE_LOSSES, *_POLICY_LOSSES):
        raise ConfigError(
            f"mindtrain does not support loss_type {theirs['loss_type']!s:.80}. Use --loss_type dpo"
            f", or one of {', '.join(_PREFERENCE_LOSSES[1:])}; with GRPO, one of "
            f"{', '.join(_POLICY_LOSSES)}."
        )
    given, out_dir = file | flags, "checkpoint.out_dir"
    objective = _named_objective(file, flags) or _implied_objective(theirs, given)
    file = _Translator(theirs, given, objective, given.get(out_dir)).in_our_keys(file)
    flags = _Translator(theirs, given, objective, flags.get(out_dir)).in_our_keys(flags)
    return _implied_defaults(theirs, file | flags, objective), file, flags


def _named_objective(*sources: Settings) -> str | None:
    names = [
        value
        for source in sources
        for key, value in source.items()
        if key == "objective.name" or (key == "compat.loss_type" and value in _PREFERENCE_LOSSES)
    ]
    return names[-1] if names else None


@dataclass
class _Translator:
    theirs: dict[str, Any]
    given: Settings
    objective: str | None  # None if nothing shows it, as in a resume
    out_dir: str | None  # It is set where --out-dir wins over this source's ways to name a run.

    def in_our_keys(self, source: Settings) -> Settings:
        """Keeps the order, so that the later of two names for one setting wins."""
        result: Settings = {}
        for key, value in source.items():
            if key == "objective.rewards":  # An earlier flag of theirs may have added to these.
                result.setdefault(key, value)
            elif key not in COMPAT_FIELDS:
                result[key] = value
            elif value is not None:
                result |= self._meaning(key.removeprefix("compat."), value)
            elif key in _CLEARED_BY_NONE:
                result[_CLEARED_BY_NONE[key]] = None
        if (source.get("compat.max_steps") or 0) > 0:
            result.pop("train.epochs", None)
        if length := source.get("compat.context_length"):
            result["data.max_seq_len"] = min(length, result["data.max_seq_len"])
        return result

    def _meaning(self, name: str, value: Any) -> Settings:
        theirs, given = self.theirs, self.given
        if (found := compat_rl.meaning(name, value, theirs, given, self.objective)) is not None:
            return found
        match name:
            case _ if name in _RENAMED:
                return {_RENAMED[name]: value}
            case _ if name in _BY_OBJECTIVE:
                keys = _BY_OBJECTIVE[name]
                is_unknown = not self.objective and given.get("checkpoint.resume")
                if self.objective not in keys and not is_unknown:
                    say(f"{name} is not needed: it is for --objective {' or '.join(keys)}.")
                    return {}
                key = keys.get(self.objective or "") or next(iter(keys.values()))
                return {f"objective.{key}": 1 - value if name == "alpha" else value}
            case "loss_type":
                is_objective = value in _PREFERENCE_LOSSES
                return {"objective.name" if is_objective else "objective.policy_loss": value}
            case "max_steps":
                return {"train.steps": value if value > 0 else None}
            case "context_length":
                return {"data.max_seq_len": min(value, given.get("data.max_seq_len", value))}
            case "eval_iters":
                return {"train.eval_rows": value * (given.get("train.batch_size") or 8)}
            case "train_path" | "pref_path":
                return {"data.paths": (value,)}
            case "from_weight":
                size = given.get("model.hidden_size"), given.get("model.use_moe")
                return {"checkpoint.init_from": self._weights(value, *size)}
            case "from_teacher_weight":
                size = theirs.get("teacher_hidden_size"), theirs.get("teacher_use_moe")
                return {"objective.teacher": self._weights(value, *size)}
            case "teacher_hidden_size" | "teacher_use_moe" if "objective.teacher" in given:
                say(f"{name} is not needed: the teacher's weights show it.")
            case "teacher_hidden_size" | "teacher_use_moe" if "from_teacher_weight" not in theirs:
                return self._meaning("from_teacher_weight", "full_sft")
            case "save_weight" | "lora_name":
                return self._named_run(name, value)
            case "save_dir" if theirs.keys().isdisjoint(("save_weight", "lora_name")):
                return {"checkpoint.out_dir": value}
            case "out_ckpt" | "ckpt_dir":
                return self._checkpoint_path(name, value)
        if (text := COMPAT_FIELDS[f"compat.{name}"].metadata["help"]).startswith("not needed"):
            say(f"{name} is {text}.")
        return {}

    def _weights(self, name: str, width: int | None, is_moe: bool | None) -> str:
        folder = self.theirs.get("save_dir")
        return str(find_weights(name, folder, width, is_moe))

    def _named_run(self, flag: str, name: str) -> Settings:
        if self.out_dir:
            say(f"{flag} is not needed to name the run: its folder is {self.out_dir}.")
            return {}
        stem = weights_name(
            name, self.given.get("model.hidden_size"), self.given.get("model.use_moe")
        )
        folder = Path(self.theirs.get("save_dir", RUNS), stem)
        say(
            f"{flag} names the run folder {folder}, which --from_weight {name} finds. For "
            f"MiniMind's own file: mindtrain export --checkpoint {folder} --out {folder}.pth"
        )
        return {"checkpoint.out_dir": str(folder)}

    def _checkpoint_path(self, flag: str, path: str) -> Settings:
        out_ckpt = self.theirs.get("out_ckpt") if flag == "ckpt_dir" else None
        if folder := self.out_dir or out_ckpt:
            say(f"{flag} is not needed: checkpoints go in the run folder, {folder}.")
            return {}
        if Path(path).is_file():
            raise ConfigError(f"{flag} names a run folder, and {path} is a file. Choose another.")
        if flag == "out_ckpt":
            say(f"{path} is a run folder here. Name it wherever you would name that file.")
        return {"checkpoint.out_dir": path}


def _implied_defaults(theirs: dict[str, Any], given: Settings, objective: str | None) -> Settings:
    """What their scripts take for granted."""
    defaults: Settings = {"objective.name": objective}
    if objective in REINFORCEMENT:
        defaults |= compat_rl.implied_defaults(theirs, given, objective)
    if "lora_name" in theirs:
        defaults["model.lora_rank"] = 16
    if source := given.get("checkpoint.init_from") or given.get("objective.teacher"):
        if theirs.keys() & {"from_weight", *_FLAGS_OF_OBJECTIVE["distill"]}:
            defaults["data.tokenizer"] = tokenizer_for(Path(source))
    elif theirs.get("train_path", "").endswith((".h5", ".hdf5")):
        defaults["data.tokenizer"] = _GPT2_TOKENIZER  # Their token files do not name it.
    elif "save_weight" in theirs:
        defaults["data.tokenizer"] = checkout_tokenizer()
    if not given.get("checkpoint.init_from"):
        if theirs.keys() & {"n_embed", "n_head", "n_blocks", "arch"}:
            defaults["model.preset"] = "gpt-406m"
        preset = (defaults | given).get("model.preset")
        if preset and preset_settings(preset).get("positions") == "learned":
            defaults["model.max_positions"] = theirs.get("context_length")
    return {key: value for key, value in defaults.items() if value and key not in given}


def _implied_objective(theirs: dict[str, Any], given: Settings) -> str | None:
    stage = theirs.get("save_weight") or Path(theirs.get("out_ckpt", "")).stem
    if given.get("objective.teacher") and theirs.keys() & {"alpha", "temperature"}:
        return "distill"
    if stage in _LATE_STAGES:
        return _LATE_STAGES[stage]
    if theirs.get("loss_type") in _POLICY_LOSSES:
        return "grpo"
    if "sft_ckpt" in theirs and "pref_path" not in theirs:  # We have these names too.
        if given.keys() & {f"objective.{n}" for n in ("gamma", "gae_lambda", "minibatch_size")}:
            return "ppo"
        if "objective.group_size" in given:
            return "grpo"
    by_flag = (name for name, flags in _FLAGS_OF_OBJECTIVE.items() if theirs.keys() & flags)
    return next(by_flag, _OBJECTIVE_OF_STAGE.get(stage))
