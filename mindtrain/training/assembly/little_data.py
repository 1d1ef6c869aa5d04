"""A fine-tune with too little data for its batch gets smaller steps, and more passes."""

import math
from dataclasses import replace
from typing import Any

from mindtrain.backends.config import BackendConfig
from mindtrain.config.automatic import DEFAULT_BATCH_SIZE, LENGTH_KEYS
from mindtrain.config.names import flag_of
from mindtrain.config.schema import Config
from mindtrain.console import format_quantity, say
from mindtrain.data.chat.packing import PackedRows
from mindtrain.data.loading.rows import RowSet
from mindtrain.model.config import pad_to_tile
from mindtrain.planning.length import steps_of
from mindtrain.planning.recipe import EASY_REPEATS
from mindtrain.training.assembly.inputs import Inputs

_BATCH_KEYS = ("train.batch_size", "train.global_batch")
_ENOUGH_STEPS, _WANTED_STEPS = 50, 100
_FEWEST_EXAMPLES = 4  # in a step
# A few answers are meant to be learned by heart. Text and preferences are not.
_MOST_EPOCHS_OF_CONVERSATIONS = 10


def may_need_it(inputs: Inputs) -> bool:
    config = inputs.config
    is_trained = config.checkpoint.init_from or (inputs.users_model and config.model.lora_rank)
    has_its_settings = (inputs.resumed and config.checkpoint.resume) or config.train.train_for
    return bool(is_trained and not has_its_settings) and (
        config.is_open(*_BATCH_KEYS) or not config.train.steps
    )


def suit_to_data(inputs: Inputs, devices: int) -> bool:
    """Changes what the user has left open in `inputs.config`. Returns whether it has."""
    config, rows = inputs.config, inputs.data.train
    groups = config.backend.row_groups(devices)
    batch, epochs = config.train.rows_per_step(groups), config.train.epochs or 1
    usual_steps = config.train.steps or steps_of(epochs, len(rows), batch)
    may_change_batch = config.is_open(*_BATCH_KEYS) and inputs.kind != "prompts"
    has_own_accumulation = not config.is_open("train.grad_accum") and config.train.grad_accum
    unit = (config.train.grad_accum or 1) * groups if has_own_accumulation else 1

    def at_most(wanted: float) -> int:
        return min(batch, unit * max(1, round(wanted / unit))) if may_change_batch else batch

    settings: dict[str, Any] = {}
    if config.train.steps:  # More rows than there are would only repeat them within a step.
        new_batch = at_most(len(rows))
    elif usual_steps >= _ENOUGH_STEPS:
        return False
    else:
        step_tokens = max(epochs * rows.tokens / _WANTED_STEPS, _least_step_tokens(rows))
        if length := _shorter_rows(inputs, step_tokens / at_most(1)):
            inputs.configure(config.changed("data", max_seq_len=length))
            settings["data.max_seq_len"], rows = length, inputs.data.train
        new_batch = at_most(step_tokens * len(rows) / rows.tokens)
        passes = _passes(inputs, rows, new_batch, epochs)
        if config.is_open(*LENGTH_KEYS) and passes > epochs:
            settings["train.epochs"] = float(passes)
        backend = config.backend
        if backend.compile and config.is_open("backend.compile") and not backend.cuda_graphs:
            settings["backend.compile"] = False  # It would take longer than the run.
    if new_batch < batch:
        settings["train.global_batch"] = new_batch
        share = new_batch // unit if has_own_accumulation else math.ceil(new_batch / groups)
        if share < (config.train.batch_size or DEFAULT_BATCH_SIZE):
            settings["train.batch_size"] = share
    if not settings:
        return False
    if new_batch < batch:  # It then has a value to go back to.
        config = config.changed("train", grad_accum=None, global_batch=batch)
    inputs.configure(config.suited(settings))
    _announce(inputs.config, rows, settings, usual_steps)
    return True


def without_compiling(settings: BackendConfig, asked: BackendConfig) -> BackendConfig:
    """The device's settings were made before the data was known."""
    return settings if asked.compile else replace(settings, compile=False)


def _passes(inputs: Inputs, rows: RowSet, batch: int, epochs: float) -> float:
    """A few examples get as many passes whether or not they fill their rows well."""
    share = _least_step_tokens(rows) / rows.tokens  # of the data, in the smallest step
    has_enough_steps = steps_of(epochs, len(rows), batch) >= _ENOUGH_STEPS
    share = share if has_enough_steps else max(share, batch / len(rows))
    most = _MOST_EPOCHS_OF_CONVERSATIONS if inputs.kind == "conversations" else EASY_REPEATS
    return min(most, math.ceil(_WANTED_STEPS * share))


def _least_step_tokens(rows: RowSet) -> float:
    return _FEWEST_EXAMPLES * rows.tokens / rows.count if isinstance(rows, PackedRows) else 0


def _shorter_rows(inputs: Inputs, row_tokens: float) -> int | None:
    """Returns a --max-seq-len that still cuts no example."""
    config, data = inputs.config, inputs.data
    is_packed = inputs.kind not in ("text", "prompts") and inputs.corpus.config.packing
    if not (is_packed and config.is_open("data.max_seq_len")) or config.backend.mesh:
        return None
    sides = data.train.length // config.data.max_seq_len
    longest = max(stored.longest_sequence for stored in data.stores.values())
    length = pad_to_tile(max(longest, math.ceil(row_tokens / sides)))
    return length if length < config.data.max_seq_len else None


def _announce(config: Config, rows: RowSet, settings: dict[str, Any], usual_steps: int) -> None:
    size = format_quantity(rows.tokens, "token")
    if isinstance(rows, PackedRows):
        size = format_quantity(rows.count, rows.noun)
    flags = " ".join(
        f"{flag_of(key)} {str(value).lower().removesuffix('.0')}"
        for key, value in settings.items()
        if key != "train.batch_size"
    )
    why = "A step would repeat it"
    if not config.train.steps:
        why = f"That would make {format_quantity(usual_steps, 'step')}"
    apart = "" if config.data.val_paths else " after the held-out share"
    say(
        f"There is little data to train on: {size}{apart}. {why}, so the run uses {flags}. "
        "Settings that you give are kept."
    )
