"""Streaming files through the tokenizer into shards."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mindtrain import console
from mindtrain.data.config import DataConfig
from mindtrain.data.readers import read_documents
from mindtrain.data.shards import ShardWriter, SourceRecord
from mindtrain.data.tokenizer import Tokenizer

# Part of the cache key: raise it when the same files would give other tokens.
RECIPE = 1
_BATCH_CHARS = 2**20


class _Piece(NamedTuple):
    source: SourceRecord
    text: str
    continues: bool  # the document began in an earlier piece
    ends: bool


def tokenize_files(
    files: list[Path], config: DataConfig, tokenizer: Tokenizer, writer: ShardWriter
) -> None:
    sources = [SourceRecord() for _ in files]
    pieces = itertools.chain.from_iterable(
        _pieces(file, config, source) for file, source in zip(files, sources, strict=True)
    )
    total = sum(file.stat().st_size for file in files)
    bytes_done = tokens_done = 0
    with console.progress("Tokenizing", total) as report:
        for batch in _batches(pieces):
            encoded = tokenizer.encode_batch(_text_to_encode(piece, tokenizer) for piece in batch)
            for piece, ids in zip(batch, encoded, strict=True):
                if tokenizer.unk_id is not None:
                    piece.source.unknown_tokens += ids.count(tokenizer.unk_id)
                if piece.ends:
                    ids.append(tokenizer.eos_id)
                size = len(piece.text.encode())
                piece.source.tokens += len(ids)
                piece.source.bytes += size
                tokens_done += len(ids)
                bytes_done += size
            writer.write(np.fromiter(itertools.chain.from_iterable(encoded), dtype=np.uint32))
            report(min(bytes_done, total), f"{tokens_done:,} tokens")
    writer.finish(sources)


def _pieces(file: Path, config: DataConfig, source: SourceRecord) -> Iterator[_Piece]:
    for document in read_documents(file, config):
        texts = document.pieces()
        if (text := next(texts, None)) is None:
            source.skip("empty", document.line)
            continue
        source.documents += 1
        continues = False
        for following in texts:
            yield _Piece(source, text, continues, ends=False)
            text, continues = following, True
        yield _Piece(source, text, continues, ends=True)


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 32  # a very short text costs more than its characters
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _text_to_encode(piece: _Piece, tokenizer: Tokenizer) -> str:
    if piece.continues and tokenizer.adds_leading_space:
        return piece.text.removeprefix(" ")
    return piece.text
