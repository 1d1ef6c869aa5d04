"""From a data config to packed conversations or pairs."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from mindtrain import console
from mindtrain.data.chat import conversations
from mindtrain.data.chat.examples import FORMAT_VERSION, Examples, read_examples, write_examples
from mindtrain.data.chat.packing import PackedRows
from mindtrain.data.chat.template import ChatTemplate
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.archives import format_ending
from mindtrain.data.formats.document import Record
from mindtrain.data.formats.readers import RECORD_ENDINGS, read_records
from mindtrain.data.inputs import PreparedData, built_from, held_out_files, training_sources
from mindtrain.data.loading import split
from mindtrain.data.sources.files import name_some
from mindtrain.data.storage.cache import hash_of
from mindtrain.data.storage.findings import report_skipped
from mindtrain.data.storage.shards import SourceRecord
from mindtrain.errors import ConfigError, DataError
from mindtrain.tokenizer.base import Tokenizer


def holds_conversations(config: DataConfig) -> bool:
    """Going by the first record."""
    file = training_sources(config).files[0] if config.paths else None
    if file and format_ending(file) in RECORD_ENDINGS and not config.text_field:
        with suppress(DataError):
            record = next(read_records(file, config, conversations.KEYS), None)
            return isinstance(record, Record) and conversations.is_conversation(record.fields)
    return False


def conversation_texts(files: list[Path], config: DataConfig, pairs: bool) -> Iterator[str]:
    """To train a tokenizer on."""
    for file in files:
        for _, example in read_examples(file, config, pairs, SourceRecord()):
            for messages, tools, _ in example:
                yield json.dumps(tools, ensure_ascii=False) if tools else ""
                for message in messages:
                    yield f"{message['role']}\n{message['content']}"
                    yield message.get("reasoning_content", "")


def prepare_conversations(config: DataConfig, tokenizer: Tokenizer, pairs: bool) -> PreparedData:
    if config.weights:
        raise ConfigError("--data-weights is for plain text. Leave it out for conversations.")
    files = training_sources(config).files
    examples = _tokenized(files, config, tokenizer, pairs)
    rows = partial(
        PackedRows,
        length=examples.group * config.max_seq_len,
        eos_id=tokenizer.eos_id,
        packing=config.packing,
    )
    everything, count = np.arange(len(examples)), examples.group * len(examples)
    if config.val_paths:
        others = _tokenized(held_out_files(config, files), config, tokenizer, pairs)
        train = rows(examples, everything)
        val = rows(others, np.arange(len(others)), first_number=count)
        count += others.group * len(others)
    else:
        held_out = _spread_share(examples, config.val_fraction)
        train, val = rows(examples, np.delete(everything, held_out)), rows(examples, held_out)
    if pairs:  # a checkpoint keeps the reference model's score for the held-out ones too
        train.fingerprint = hash_of(train.fingerprint, val.fingerprint)
    details = {"targets": examples.targets, "truncated": examples.truncated}
    return PreparedData(train, val, examples.sources, examples.sha256, count, details)


def _spread_share(examples: Examples, fraction: float | None) -> np.ndarray:
    if len(examples) < 2:
        raise DataError("One conversation leaves none to hold out. Add more, or give --val-data.")
    fraction = fraction or split.default_fraction(int(examples.sizes.sum()))
    count = min(max(1, round(fraction * len(examples))), len(examples) - 1)
    return np.arange(1, count + 1) * len(examples) // count - 1


def _tokenized(
    files: list[Path], config: DataConfig, tokenizer: Tokenizer, pairs: bool
) -> Examples:
    template = ChatTemplate(tokenizer).source
    recipe = [FORMAT_VERSION, tokenizer.sha256, tokenizer.settings, template, config.max_seq_len]
    write = partial(write_examples, files=files, config=config, tokenizer=tokenizer, pairs=pairs)
    examples = Examples(built_from(files, config, "conversations", [*recipe, pairs], write), pairs)
    noun = "pair" if pairs else "conversation"
    report_skipped(files, examples.sources, noun)
    if not len(examples):
        is_too_long = any("too long" in source.skipped for source in examples.sources)
        raise DataError(
            f"No {noun} in {name_some(files, len(files))} can be learned from. "
            + ("Raise --max-seq-len." if is_too_long else "Name other files.")
        )
    if examples.truncated:
        console.say(
            f"Cut {examples.truncated:,} of {len(examples):,} {noun}s at {config.max_seq_len:,} "
            "tokens: their ends are not learned. Raise --max-seq-len to keep them whole."
        )
    return examples
