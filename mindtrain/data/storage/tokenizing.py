"""Streaming files through the tokenizer into shards."""

import array
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindtrain import console
from mindtrain.data.config import DataConfig
from mindtrain.data.formats.document import BadRecord, Document, Title, Tokens
from mindtrain.data.formats.readers import read_documents
from mindtrain.data.storage.shards import ShardWriter, SourceRecord
from mindtrain.errors import DataError
from mindtrain.tokenizer.base import Tokenizer, any_token

# This is part of the cache key. Raise it when the same files would give other tokens.
CACHE_VERSION = 2
_BATCH_CHARS = 2**20
_COUNTS = ("documents", "tokens", "bytes", "unknown_tokens", "control_tokens")


class _Piece(NamedTuple):
    source: int
    content: str | Tokens
    continues: bool = False  # The document began in an earlier piece.
    ends: bool = False


class _Encoded(NamedTuple):
    source: int
    pieces: int
    ids: np.ndarray
    counts: SourceRecord  # to add to its file's


def document_start(tokenizer: Tokenizer, config: DataConfig) -> list[int]:
    """Returns the ids before each document. The end of the one before can serve as them."""
    return (
        tokenizer.start_ids if config.add_bos and tokenizer.start_ids != [tokenizer.eos_id] else []
    )


def tokenize_files(
    files: list[Path], config: DataConfig, tokenizer: Tokenizer, writer: ShardWriter
) -> None:
    """After an interruption, the files are read again but only the rest is tokenized."""
    read = [SourceRecord() for _ in files]
    pieces = itertools.chain.from_iterable(
        _pieces(file, config, index, read[index]) for index, file in enumerate(files)
    )
    done, sources = writer.resume(len(files))
    encoder = _Encoder(tokenizer, config, files)
    total = sum(file.stat().st_size for file in files)
    size, tokens = sum(s.bytes for s in sources), sum(s.tokens for s in sources)
    with console.progress("Tokenizing", total) as report:
        for batch in _overlapped(encoder.encode, _batches(itertools.islice(pieces, done, None))):
            for index, count, ids, counts in batch:
                writer.write(ids)
                for name in _COUNTS:
                    vars(sources[index])[name] += getattr(counts, name)
                done, size, tokens = done + count, size + counts.bytes, tokens + len(ids)
            writer.save_progress(done, sources)
            report(min(size, total), f"{tokens:,} tokens")
    for source, stats in zip(sources, read, strict=True):
        source.documents += stats.documents
        source.skipped, source.skipped_lines = stats.skipped, stats.skipped_lines
        source.text_field, source.title_lines = stats.text_field, stats.title_lines
    writer.finish(sources)


def _pieces(file: Path, config: DataConfig, index: int, stats: SourceRecord) -> Iterator[_Piece]:
    for item in read_documents(file, config):
        if isinstance(item, BadRecord):
            stats.skip(item.reason, item.line)
        elif isinstance(item, Title):
            stats.title_lines = item.lines
        elif isinstance(item, Document):
            stats.text_field = item.field or stats.text_field
            texts = item.pieces()
            if (text := next(texts, None)) is None:
                stats.skip("empty", item.line)
                continue
            stats.documents += 1
            continues = False
            for following in texts:
                yield _Piece(index, text, continues)
                text, continues = following, True
            yield _Piece(index, text, continues, ends=True)
        else:
            yield _Piece(index, item)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        # A very short text costs more than its characters.
        size += len(piece.content) + 32 if isinstance(piece.content, str) else _BATCH_CHARS
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _overlapped(
    encode: Callable[[list[_Piece]], list[_Encoded]], batches: Iterable[list[_Piece]]
) -> Iterator[list[_Encoded]]:
    """The tokenizer's own threads work on one batch while Python reads or converts another."""
    with ThreadPoolExecutor(2, "mindtrain-tokenize") as threads:
        begun = (threads.submit(encode, batch) for batch in batches)
        for first, _ in itertools.pairwise(itertools.chain(begun, [None])):
            assert first
            yield first.result()


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, config: DataConfig, files: list[Path]) -> None:
        self._files = files
        self._tokenizer, self._parse = tokenizer, config.parse_control_tokens
        self._control, self._start = tokenizer.control_tokens(), document_start(tokenizer, config)
        self._control_token_pattern, self._declared = (
            any_token(self._control),
            tokenizer.data_tokens,
        )
        self._token_bytes = tokenizer.token_bytes()

    def encode(self, batch: list[_Piece]) -> list[_Encoded]:
        by_file = itertools.groupby(batch, lambda piece: piece.source)
        return [self._encode_of_file(index, list(pieces)) for index, pieces in by_file]

    def _encode_of_file(self, index: int, pieces: list[_Piece]) -> _Encoded:
        counts = SourceRecord()
        if isinstance(pieces[0].content, Tokens):
            ids = self._take_tokens(pieces[0].content, counts, self._files[index])
        else:
            ids = self._encode_texts(pieces, counts)
        counts.tokens = len(ids)
        if self._tokenizer.unk_id is not None:
            counts.unknown_tokens = int((ids == self._tokenizer.unk_id).sum())
        return _Encoded(index, len(pieces), ids, counts)

    def _take_tokens(self, tokens: Tokens, source: SourceRecord, file: Path) -> np.ndarray:
        ids, size = tokens.ids, self._tokenizer.vocab_size
        if len(outside := np.flatnonzero((ids < 0) | (ids >= size))):
            raise DataError(
                f"{file}, token {tokens.start + outside[0]}: id {ids[outside[0]]} is not among the "
                f"tokenizer's {size:,}. Give the --tokenizer that made the file."
            )
        source.documents += int((ids == self._tokenizer.eos_id).sum())
        source.bytes += int(self._token_bytes[ids].sum())
        return ids

    def _encode_texts(self, pieces: list[_Piece], source: SourceRecord) -> np.ndarray:
        texts = [self._text_of(piece) for piece in pieces]
        source.bytes += sum(len(str(piece.content).encode()) for piece in pieces)
        parts = list(map(self._control_token_pattern.split, texts))  # Text and tokens alternate.
        source.control_tokens += sum(s not in self._declared for p in parts for s in p[1::2])
        encoded = (
            self._with_control_tokens(parts) if self._parse else self._tokenizer.encode_batch(texts)
        )
        joined = array.array("I")  # It takes lists three times as fast as NumPy does.
        for piece, ids in zip(pieces, encoded, strict=True):
            if not piece.continues and ids[: len(self._start)] != self._start:
                ids[:0] = self._start
            if piece.ends and ids[-1:] != [self._tokenizer.eos_id]:
                ids.append(self._tokenizer.eos_id)
            joined.fromlist(ids)
        return np.asarray(joined)

    def _with_control_tokens(self, parts: list[list[str]]) -> list[list[int]]:
        plain = iter(self._tokenizer.encode_batch(text for split in parts for text in split[::2]))
        encoded = []
        for split in parts:
            encoded.append(ids := next(plain))
            for spelling in split[1::2]:
                ids += [self._control[spelling], *next(plain)]
        return encoded

    def _text_of(self, piece: _Piece) -> str:
        assert isinstance(piece.content, str)
        if piece.continues and self._tokenizer.adds_leading_space:
            return piece.content.removeprefix(" ")
        return piece.content
