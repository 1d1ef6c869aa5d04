"""From a data config to a tokenizer and rows, doing only what the cache does not hold."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from mindtrain import console
from mindtrain.data.chat.prepare import (
    conversation_texts,
    holds_conversations,
    prepare_conversations,
)
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import Document
from mindtrain.data.formats.readers import holds_tokens, read_documents
from mindtrain.data.inputs import PreparedData, built_from, held_out_files, training_sources
from mindtrain.data.loading.mixing import MixedRows
from mindtrain.data.loading.rows import Rows
from mindtrain.data.loading.split import hold_out_tails
from mindtrain.data.sources.files import find_sources, name_some
from mindtrain.data.storage import shards, tokenizing
from mindtrain.data.storage.findings import report_findings
from mindtrain.data.storage.shards import ShardSet, ShardWriter
from mindtrain.errors import DataError
from mindtrain.tokenizer import training as tokenizer_training
from mindtrain.tokenizer.base import CHAT_TOKENS, END_OF_TEXT, Tokenizer
from mindtrain.tokenizer.files import local_tokenizer_file
from mindtrain.tokenizer.loading import load_tokenizer

_RESERVED = re.compile("|".join(map(re.escape, (END_OF_TEXT, *CHAT_TOKENS))))
Kind = Literal["text", "conversations", "pairs"]


def check_sources(config: DataConfig) -> None:
    """Raises for the mistakes that can be found without reading a file."""
    find_sources(config.paths, None)
    find_sources(config.val_paths, None)
    if config.tokenizer is not None:
        local_tokenizer_file(config.tokenizer)


class Corpus:
    """The text that a data config names."""

    def __init__(self, config: DataConfig) -> None:
        self.config = config

    def holds_conversations(self) -> bool:
        return holds_conversations(self.config)

    def tokenizer(self, vocab_size: int, kind: Kind = "text") -> Tokenizer:
        return obtain_tokenizer(self.config, vocab_size, kind)

    def prepare(
        self, tokenizer: Tokenizer, kind: Kind = "text", *, hold_out: bool = True
    ) -> PreparedData:
        return prepare(self.config, tokenizer, kind, hold_out=hold_out)


def obtain_tokenizer(config: DataConfig, vocab_size: int, kind: Kind = "text") -> Tokenizer:
    if config.tokenizer is not None:
        return load_tokenizer(config.tokenizer)
    files = training_sources(config).files
    if tokenized := [file for file in files if holds_tokens(file)]:
        raise DataError(
            f"{tokenized[0]} holds token ids. Name the tokenizer that made it: for "
            "train-llm-from-scratch's files, --tokenizer openai-community/gpt2."
        )

    def train(folder: Path) -> None:
        console.say(f"Training a tokenizer of {vocab_size:,} tokens.")
        is_text = kind == "text"
        texts = (
            _texts(files, config) if is_text else conversation_texts(files, config, kind == "pairs")
        )
        tokenizer_training.train_tokenizer(texts, vocab_size).save(folder)

    recipe = [tokenizer_training.RECIPE, vocab_size, kind]
    tokenizer = load_tokenizer(built_from(files, config, "tokenizers", recipe, train))
    if tokenizer.vocab_size < vocab_size:
        console.say(
            f"The text is too small for a vocabulary of {vocab_size:,}: "
            f"the tokenizer has {tokenizer.vocab_size:,} tokens."
        )
    return tokenizer


def prepare(
    config: DataConfig, tokenizer: Tokenizer, kind: Kind = "text", *, hold_out: bool = True
) -> PreparedData:
    if kind != "text":
        return prepare_conversations(config, tokenizer, pairs=kind == "pairs")
    sources = training_sources(config)
    files = sources.files
    stream = val_stream = _tokenized(files, config, tokenizer)
    bounds = [0, *itertools.accumulate(source.tokens for source in stream.sources)]
    train_spans = (
        [range(*pair) for pair in itertools.pairwise(bounds)]
        if config.weights
        else [range(len(stream))]
    )
    val_spans: list[range] = []
    if hold_out and config.val_paths:
        val_stream = _tokenized(held_out_files(config, files), config, tokenizer)
        val_spans = [range(len(val_stream))]
    elif hold_out:
        train_spans, val_spans = hold_out_tails(stream, config.val_fraction)
    return PreparedData(
        train=_training_rows(
            stream, train_spans, [bounds[n] for n in itertools.accumulate(sources.counts)], config
        ),
        val=Rows(val_stream, val_spans, config.max_seq_len),
        sources=stream.sources,
        sha256=stream.sha256,
    )


def _training_rows(
    stream: ShardSet, spans: list[range], ends: list[int], config: DataConfig
) -> Rows:
    """`ends`: where in the stream the files of each path end."""
    if len(config.weights) < 2:
        return Rows(stream, spans, config.max_seq_len)
    parts = [
        [s for s in spans if s and a <= s.start < b] for a, b in itertools.pairwise([0, *ends])
    ]
    for path, part in zip(config.paths, parts, strict=True):
        if not part:
            raise DataError(f"{path} has a weight but no text of its own. Leave it out.")
    return MixedRows(stream, parts, config.max_seq_len, config.weights)


def _texts(files: list[Path], config: DataConfig) -> Iterator[str]:
    total, done = sum(file.stat().st_size for file in files), 0
    with console.progress("Sampling text", total) as report:
        for file in files:
            for document in read_documents(file, config):
                for piece in document.pieces() if isinstance(document, Document) else ():
                    done += len(piece.encode())
                    report(min(done, total))
                    yield from _RESERVED.split(piece) if config.parse_control_tokens else [piece]
    if not done:
        raise _no_text(files)


def _tokenized(files: list[Path], config: DataConfig, tokenizer: Tokenizer) -> ShardSet:
    def write(folder: Path) -> None:
        writer = ShardWriter(folder, tokenizer, shards.SHARD_TOKENS)
        tokenizing.tokenize_files(files, config, tokenizer, writer)

    recipe = [shards.FORMAT_VERSION, tokenizer.sha256, tokenizer.eos_id]
    stream = ShardSet(built_from(files, config, "shards", recipe, write), tokenizer)
    if len(stream) < 2:
        raise _no_text(files)
    report_findings(files, stream, config)
    return stream


def _no_text(files: list[Path]) -> DataError:
    return DataError(f"There is no text in {name_some(files, len(files))}. Name files with text.")
