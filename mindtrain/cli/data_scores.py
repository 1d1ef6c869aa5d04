"""`eval` without an exam: chooses the measure that suits the data and the model, and prints it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from mindtrain.checkpoint.reading import Checkpoint, ModelSource
from mindtrain.config.named_code import check_named_code
from mindtrain.config.parser import Settings
from mindtrain.config.resolve import section
from mindtrain.config.schema import Config, ModelSection, flatten
from mindtrain.config.unused import Situation, report_unused, say_unused
from mindtrain.console import format_perplexity, format_quantity, say
from mindtrain.data.config import DataConfig
from mindtrain.data.prepare import Corpus, Kind
from mindtrain.errors import CheckpointError, ConfigError, naming_role
from mindtrain.interop.sources import open_source
from mindtrain.objectives.base import Objective
from mindtrain.objectives.config import REINFORCEMENT, ObjectiveConfig, objective_class
from mindtrain.training.scoring import Scorer

_LONGEST_DEFAULT_ROW = 8192
_NEED_A_REFERENCE = ("dpo", "kto")
_NOUNS = {"pairs": "pair", "labelled": "labelled example", "prompts": "prompt"}


def score_data(
    source: ModelSource,
    given: Settings,
    make_scorer: Callable[[Corpus, Kind], Scorer],
    reference: str | None,
    sampling: dict[str, Any],  # those of temperature, max_new_tokens and seed that were given
) -> dict[str, Any]:
    saved = source.manifest.settings if isinstance(source, Checkpoint) else {}
    corpus = Corpus(_data_config(source, saved, given))
    name = given.get("objective.name") or ("grpo" if given.get("objective.rewards") else None)
    own = saved.get("objective", {}).get("name")
    kind = (name and objective_class(name).data_kind) or _kind_for(own, corpus)
    if not name and own and objective_class(own).data_kind == kind:
        name = own  # The score is then comparable with the run's.
    elif not name and reference and kind in ("pairs", "labelled"):
        name = "dpo" if kind == "pairs" else "kto"
    config = _objective_config(name or "pretrain", saved, given, sampling)
    _report_unused(source, corpus, kind, config, given)
    if reference and name not in _NEED_A_REFERENCE:
        say_unused(["reference"], ": it is for --objective dpo or kto")
    if given.get("objective.name") == "distill":
        say_unused(["objective.name"], ": a student is scored by its plain loss, as in its run")
    if sampling and kind != "prompts":
        flag = next(iter(sampling)).replace("_", "-")
        raise ConfigError(f"--{flag} is for --task gsm8k, or for --reward. Leave it out.")
    if name == "reward" and getattr(source, "objective", "reward") != "reward":
        raise ConfigError(f"{source.name} is no reward model. Leave out --objective.")
    if kind == "prompts":
        if not config.rewards:
            raise ConfigError("Prompts are scored by a reward. Add --reward exact, or your own.")
        limit = source.model_config.max_positions - 1  # An answer needs a position.
        corpus.config = replace(corpus.config, max_seq_len=min(corpus.config.max_seq_len, limit))
        scores = make_scorer(corpus, kind).rewards(config, sampling.get("seed", 0))
        return _printed(scores, kind, "")
    scorer = make_scorer(corpus, kind)
    if kind in ("text", "conversations"):
        length = f", in rows of {corpus.config.max_seq_len:,}" if kind == "text" else ""
        return _printed(scorer.loss(Objective()), kind, length)
    first = _reference(reference, saved) if name in _NEED_A_REFERENCE else None
    if name in _NEED_A_REFERENCE and not first:
        say(f"{name}'s own loss needs the model that it started from: add --reference MODEL.")
    elif name:
        scores = scorer.loss(objective_class(name).from_config(config), first)
        return _printed(scores | {"objective": name}, kind, "")
    return _printed(scorer.replies(), kind, "")


def _data_config(source: ModelSource, saved: dict[str, Any], given: Settings) -> DataConfig:
    model = source.model_config
    length = min(model.trained_length or model.max_positions, _LONGEST_DEFAULT_ROW)
    usual: Settings = {"max_seq_len": length}
    if saved:
        usual |= {name: saved["data"].get(name, False) for name in ("add_bos", "raw_prompts")}
    # Config checks the length against the model's.
    data = DataConfig(**usual | section(given, "data"))
    return Config(ModelSection(**vars(model)), data).data


def _kind_for(own: str | None, corpus: Corpus) -> Kind:
    """Some records can be read in two ways. A run's are read as it has read its own."""
    kind = corpus.likely_kind()
    if own in REINFORCEMENT and kind == "conversations":
        say("This run learned from rewards, so they score its answers. For a loss: --objective sft")
        return "prompts"
    return "labelled" if own == "kto" and kind == "pairs" else kind


def _objective_config(
    name: str, saved: dict[str, Any], given: Settings, sampling: dict[str, Any]
) -> ObjectiveConfig:
    own = saved.get("objective", {})
    is_alike = own.get("name") == name or {own.get("name"), name} <= set(REINFORCEMENT)
    known = {field.name for field in fields(ObjectiveConfig)}
    settings = flatten({"objective": {k: v for k, v in own.items() if is_alike and k in known}})
    check_named_code(settings := settings | given, given)
    names = {"temperature": "eval_temperature", "max_new_tokens": "max_new_tokens"}
    flags: Settings = {names[key]: value for key, value in sampling.items() if key in names}
    flags["name"] = name
    return ObjectiveConfig(**section(settings, "objective") | flags)


def _report_unused(
    source: ModelSource, corpus: Corpus, kind: Kind, objective: ObjectiveConfig, given: Settings
) -> None:
    config = Config(ModelSection(**vars(source.model_config)), corpus.config, objective)
    situation = Situation("eval", kind, corpus.endings, samples=kind == "prompts")
    report_unused(replace(config, named=frozenset(given)), situation)


def _reference(given: str | None, saved: dict[str, Any]) -> ModelSource | None:
    if given:
        with naming_role("reference", "--reference"):
            return open_source(given)
    if saved and saved["objective"]["name"] in _NEED_A_REFERENCE:
        with suppress(CheckpointError):
            return open_source(first) if (first := saved["checkpoint"]["init_from"]) else None
    return None


def _printed(scores: dict[str, Any], kind: Kind, more: str) -> dict[str, Any]:
    examples = format_quantity(scores.get("n", 0), _NOUNS.get(kind, "conversation"))
    if kind == "prompts":
        print(
            f"reward {scores['reward']:.3f}  length {scores['completion_length']:.1f}  "
            f"cut off {scores['truncated_share']:.0%}  on {examples}"
        )
    elif "objective" in scores:
        print(
            f"{scores['objective']} loss {scores['loss']:.4f}  accuracy {scores['accuracy']:.1%}  "
            f"margin {scores['margin']:.3f}  on {examples}"
        )
    else:
        whose = "of the good replies in" if "rejected_loss" in scores else "of the replies in"
        print(
            f"loss {scores['loss']:.4f}  perplexity {format_perplexity(scores['perplexity'])}  "
            f"{scores['bpb']:.3f} bits per byte  on {scores['tokens']:,} tokens"
            + (more or f" {whose} {examples}")
        )
        if "rejected_loss" in scores:
            print(f"loss {scores['rejected_loss']:.4f} on the bad replies")
        if "accuracy" in scores:
            print(f"accuracy {scores['accuracy']:.1%}: the chosen reply is likelier, per token")
    return scores if kind == "text" else scores | {"kind": kind}
