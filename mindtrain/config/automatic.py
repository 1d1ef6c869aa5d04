"""The values that mindtrain has chosen for a run, which its saved config tells from the user's.

Such a config repeats its run exactly. With flags that change the recipe, it gives what the run's
own command would have given with those flags.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from mindtrain.config.parser import Settings
from mindtrain.console import say
from mindtrain.errors import ConfigError
from mindtrain.model.family import depth_of
from mindtrain.optim.config import OptimConfig, pretraining_lr

KEY = "train.automatic"
DEFAULT_BATCH_SIZE = 8
BATCH_KEYS = ("train.batch_size", "train.grad_accum", "train.global_batch")
LENGTH_KEYS = ("train.steps", "train.epochs")
# A shipped config's values for these give way when the data is too little for them.
SUITED_TO_DATA = (*BATCH_KEYS, "train.epochs", "data.max_seq_len", "backend.compile")
_OF_THE_TUNED_FAMILY = (
    *("train.steps", "model.vocab_size", "data.shift_rows", "optim.name", "optim.schedule"),
    *("optim.warmup_steps", "optim.decay_fraction", "optim.min_lr", "optim.beta1", "optim.beta2"),
    *("optim.muon_momentum", "optim.muon_steps", "optim.embedding_lr_scale"),
    *("optim.weight_decay", "optim.embedding_weight_decay"),
)
_RECIPE = (
    *("model.", "data.", "objective.", "optim.", "checkpoint.init_from", "train.train_for"),
    *BATCH_KEYS,
    *LENGTH_KEYS,
)
_VALUE = r"[\w.+-]{1,40}"
_ENTRY = re.compile(rf"(\w+\.\w+)=({_VALUE})(?: from (\d{{1,12}}(?:\.\d+)?|True|None))?")


class Entry(NamedTuple):
    value: str
    earlier: str | None = None  # what it had been, if too little data has changed it

    def holds(self, value: Any) -> bool:
        return self.value == _as_text(value)


def parse_entries(words: Iterable[str]) -> dict[str, Entry]:
    matches = list(map(_ENTRY.fullmatch, words))
    if not all(match and match[1] in derivable_keys(follows_rules=True) for match in matches):
        raise ConfigError(f"A run writes {KEY} itself, and this one has been edited. Remove it.")
    return {match[1]: Entry(match[2], match[3]) for match in matches if match}


def format_entries(entries: Mapping[str, Entry]) -> tuple[str, ...]:
    return tuple(
        f"{key}={value}" + (f" from {earlier}" if earlier not in (None, value) else "")
        for key, (value, earlier) in sorted(entries.items())
    )


def entry_of(value: Any, earlier: Any = ...) -> Entry:
    return Entry(_as_text(value), None if earlier is ... else _as_text(earlier))


def _as_text(value: Any) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def derivable_keys(follows_rules: bool) -> tuple[str, ...]:
    return ("optim.lr", *SUITED_TO_DATA, *(_OF_THE_TUNED_FAMILY if follows_rules else ()))


def is_tuned(preset: str, init_from: str | None) -> bool:
    """The tuned family's rules are for new weights."""
    return depth_of(preset) is not None and not init_from


def was_suited_to_data(words: Iterable[str]) -> bool:
    return any(entry.earlier for entry in parse_entries(words).values())


def without_entries(settings: Settings, keys: Iterable[str]) -> Settings:
    """These keys are the user's from now on."""
    entries, keys = parse_entries(settings.get(KEY, ())), set(keys)
    left = {key: entry for key, entry in entries.items() if key not in keys}
    return settings | {KEY: format_entries(left)} if entries else settings


def derive_again(file: Settings, flags: Settings, ranks: int) -> tuple[Settings, set[str]]:
    """Returns a saved config without the values that no longer follow, and its suggested keys."""
    listed = parse_entries(file[KEY]) if KEY in file else _of_an_older_run(file)
    entries = {key: entry for key, entry in listed.items() if entry.holds(file.get(key))}
    changed = {key for key in flags if key.startswith(_RECIPE) and flags[key] != file.get(key)}
    changed |= listed.keys() - entries.keys()  # The user has edited these in the file.
    if not changed:
        return file, set()

    # What a time has chosen was measured, and so cannot be derived without measuring again.
    is_measured = file.get("train.train_for") and "train.train_for" not in changed
    model = file.get("model.preset", ""), file.get("checkpoint.init_from")
    follows_rules = is_tuned(*model) and not is_measured
    result = {k: v for k, v in file.items() if k != KEY and not (k in LENGTH_KEYS and v is None)}
    for key, entry in entries.items():
        is_by_rule = key.startswith("optim.") or (follows_rules and key != "backend.compile")
        if is_by_rule or entry.earlier == "None":
            result.pop(key, None)
        elif entry.earlier:
            result[key] = _earlier_value(key, entry.earlier)
    if result.get("train.grad_accum", 0) is None:
        del result["train.grad_accum"]
    has_new_micro_batch = "train.batch_size" in changed and flags.keys().isdisjoint(BATCH_KEYS[1:])
    if has_new_micro_batch and "train.global_batch" in entries.keys() & result.keys():
        result = _with_accumulation(result, listed, ranks)
    return result, entries.keys() & result.keys()


def _earlier_value(key: str, text: str) -> Any:
    return text == "True" if key == "backend.compile" else (float if "epochs" in key else int)(text)


def _with_accumulation(file: Settings, entries: Mapping[str, Entry], ranks: int) -> Settings:
    """The global batch had followed from the micro-batch, and so follows a new one."""
    file, entry = dict(file), entries.get("train.batch_size")
    rows, size = file.pop("train.global_batch"), file.get("train.batch_size")
    if entry and entry.value.isdecimal() and not entry.earlier:  # An edit has replaced it.
        size = int(entry.value)
    sharing = file.get("backend.context_parallel", 1) * file.get("backend.tensor_parallel", 1)
    accumulation = round(rows / ((size or DEFAULT_BATCH_SIZE) * max(1, ranks // sharing)))
    saved = entries["train.global_batch"].value
    say(
        f"The global batch follows --batch-size. To keep the saved one, add --global-batch {saved}."
    )
    return file | {"train.grad_accum": max(1, accumulation)}


def _of_an_older_run(file: Settings) -> dict[str, Entry]:
    keys = ["train.global_batch"] if file.get("train.global_batch") else []
    name, width = file.get("optim.name", OptimConfig.name), file.get("model.hidden_size")
    if width and file.get("optim.lr") == pretraining_lr(name, width):
        keys.append("optim.lr")
    return {key: entry_of(file[key]) for key in keys}
