"""From a data config to a tokenizer and rows, doing only what the cache does not hold."""

import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mindtrain import console
from mindtrain.data import shards, tokenizer_training, tokenizing
from mindtrain.data.cache import build_once, cache_root, file_sha256, hash_of
from mindtrain.data.config import DataConfig
from mindtrain.data.findings import report_findings
from mindtrain.data.formats.document import Document
from mindtrain.data.mixing import MixedRows
from mindtrain.data.readers import holds_tokens, read_documents, reading_options
from mindtrain.data.rows import Rows
from mindtrain.data.sample import sample_files
from mindtrain.data.shards import ShardSet, ShardWriter
from mindtrain.data.sources import Sources, find_sources, name_some
from mindtrain.data.split import hold_out_tails
from mindtrain.data.tokenizer import CHAT_TOKENS, END_OF_TEXT, Tokenizer, load_tokenizer
from mindtrain.data.tokenizer_files import local_tokenizer_file
from mindtrain.errors import DataError

_RESERVED = re.compile("|".join(map(re.escape, (END_OF_TEXT, *CHAT_TOKENS))))
_SAMPLE_NOTE = (
    "No --data given: using the built-in sample, Python's help topics and standard library source."
)
# Training a tokenizer and tokenizing both need the files: they are fetched and announced once.
_found: dict[int, Sources] = {}


@dataclass(frozen=True)
class PreparedData:
    """The counts and the hash are those of `config.paths`, before anything is held out."""

    train: Rows
    val: Rows
    documents: int
    tokens: int  # with the eos after each document
    bytes: int  # of the text, in UTF-8
    skipped: int
    sha256: str  # of the tokens as little-endian uint32


def check_sources(config: DataConfig) -> None:
    """Raises for the mistakes that can be found without reading a file."""
    find_sources(config.paths, None)
    find_sources(config.val_paths, None)
    if config.tokenizer is not None:
        local_tokenizer_file(config.tokenizer)


def obtain_tokenizer(config: DataConfig, vocab_size: int) -> Tokenizer:
    if config.tokenizer is not None:
        return load_tokenizer(config.tokenizer)
    files = _training_sources(config).files
    if tokenized := [file for file in files if holds_tokens(file)]:
        raise DataError(
            f"{tokenized[0]} holds token ids. Name the tokenizer that made it: for "
            "train-llm-from-scratch's files, --tokenizer openai-community/gpt2."
        )

    def train(folder: Path) -> None:
        console.say(f"Training a tokenizer of {vocab_size:,} tokens.")
        tokenizer_training.train_tokenizer(_texts(files, config), vocab_size).save(folder)

    recipe = [tokenizer_training.RECIPE, vocab_size]
    tokenizer = load_tokenizer(_built_from(files, config, "tokenizers", recipe, train))
    if tokenizer.vocab_size < vocab_size:
        console.say(
            f"The text is too small for a vocabulary of {vocab_size:,}: "
            f"the tokenizer has {tokenizer.vocab_size:,} tokens."
        )
    return tokenizer


def prepare(config: DataConfig, tokenizer: Tokenizer, *, hold_out: bool = True) -> PreparedData:
    sources = _training_sources(config)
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
        val_stream = _tokenized(_held_out_files(config, files), config, tokenizer)
        val_spans = [range(len(val_stream))]
    elif hold_out:
        train_spans, val_spans = hold_out_tails(stream, config.val_fraction)
    return PreparedData(
        train=_training_rows(
            stream, train_spans, [bounds[n] for n in itertools.accumulate(sources.counts)], config
        ),
        val=Rows(val_stream, val_spans, config.max_seq_len),
        documents=sum(source.documents for source in stream.sources),
        tokens=len(stream),
        bytes=sum(source.bytes for source in stream.sources),
        skipped=sum(sum(source.skipped.values()) for source in stream.sources),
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


def _training_sources(config: DataConfig) -> Sources:
    if id(config) not in _found:
        cache = cache_root(config.cache_dir)
        sources = (
            find_sources(config.paths, cache) if config.paths else Sources(sample_files(cache))
        )
        _found[id(config)] = sources
        weakref.finalize(config, _found.pop, id(config))
        for note in sources.notes() if config.paths else [_SAMPLE_NOTE]:
            console.say(note)
    return _found[id(config)]


def _held_out_files(config: DataConfig, training_files: list[Path]) -> list[Path]:
    sources = find_sources(config.val_paths, cache_root(config.cache_dir))
    for note in sources.notes():
        console.say(note)
    if config.val_fraction is not None:
        console.say("data.val_fraction is not used, because --val-data is given.")
    trained_on = {file.resolve() for file in training_files}
    if both := [file for file in sources.files if file.resolve() in trained_on]:
        console.say(
            "The held-out loss will be too good, because --val-data is also trained on: "
            f"{name_some(both, len(both))}."
        )
    return sources.files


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
    stream = ShardSet(_built_from(files, config, "shards", recipe, write), tokenizer)
    if len(stream) < 2:
        raise _no_text(files)
    report_findings(files, stream, config)
    return stream


def _built_from(
    files: list[Path],
    config: DataConfig,
    kind: str,
    recipe: object,
    build: Callable[[Path], None],
) -> Path:
    """The cache folder that `build` makes from these files' content."""

    cache = cache_root(config.cache_dir)

    def content_key() -> str:
        contents = [[file_sha256(file, cache), *reading_options(file, config)] for file in files]
        return hash_of(tokenizing.RECIPE, recipe, contents)

    def build_and_check(folder: Path) -> None:
        build(folder)
        if content_key() != key:
            raise DataError("The data changed while it was read. Run again once it is complete.")

    key = content_key()
    return build_once(cache / kind, key, build_and_check, resumable=kind == "shards")


def _no_text(files: list[Path]) -> DataError:
    return DataError(f"There is no text in {name_some(files, len(files))}. Name files with text.")
