"""The documents in a file, one reader for each format."""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mindtrain.data.config import DataConfig
from mindtrain.data.decoding import check_decoded, open_text
from mindtrain.data.pieces import split_into_pieces
from mindtrain.errors import DataError, did_you_mean

_CHUNK_CHARS = 2**20
_DOS_END_OF_FILE = "\x1a"


class Document(NamedTuple):
    line: int
    chunks: Iterable[str]  # lazy, so that a document may be larger than memory

    def pieces(self) -> Iterator[str]:
        """The text in pieces to tokenize; none if it is all white space."""
        pieces = split_into_pieces(self.chunks)
        opening = []
        for piece in pieces:
            opening.append(piece)
            if not piece.isspace():
                return itertools.chain(opening, pieces)
        return iter(())


def read_text(path: Path, config: DataConfig) -> Iterator[Document]:
    yield Document(1, _without_outer_newlines(_chunks(path)))


def _chunks(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as stream:
        while chunk := stream.read(_CHUNK_CHARS):
            check_decoded(chunk, path, line)
            line += chunk.count("\n")
            yield chunk


def _without_outer_newlines(chunks: Iterable[str]) -> Iterator[str]:
    """Editors add and drop these unasked, so they must not change the tokens."""
    held = None
    for chunk in chunks:
        text = chunk.lstrip("\n") if held is None else held + chunk
        if text:
            body = text.rstrip("\n" + _DOS_END_OF_FILE)
            held = text[len(body) :]
            yield body


def read_jsonl(path: Path, config: DataConfig) -> Iterator[Document]:
    decoder = json.JSONDecoder(strict=False)  # a raw tab in a string is not ambiguous
    with open_text(path) as stream:
        for number, line in enumerate(stream, 1):
            check_decoded(line, path, number)
            # Files that were joined end to end keep their byte-order marks.
            line = line.lstrip("\ufeff").rstrip().rstrip(_DOS_END_OF_FILE)
            if not line:
                continue
            try:
                text = _text_of(_parse(line, decoder), config.text_field)
            except DataError as error:
                raise DataError(f"{path}, line {number}: {error}") from None
            yield Document(number, [text])


def _parse(line: str, decoder: json.JSONDecoder) -> Any:
    try:
        return decoder.decode(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        cause = "a number is too long or the nesting too deep"
    raise DataError(
        f"broken JSON ({cause}). Each line must be one whole object, such as "
        '{"text": "..."}: repair or remove this one.'
    )


def _text_of(record: Any, field: str) -> str:
    if not isinstance(record, dict):
        raise DataError(f'not a JSON object. Write each line as {{"{field}": "..."}}.')
    text = record[field if field in record else _key_like(field, list(record))]
    if text is None:
        return ""
    if not isinstance(text, str):
        raise DataError(
            f'"{field}" is not a string. Make it one, or name another key with --data.text-field.'
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(
            f"\\u{ord(text[error.start]):04x} is a lone surrogate, half of a character that was "
            "cut in two. Remove it or restore the other half."
        ) from None
    return text


def _key_like(field: str, keys: list[str]) -> str:
    alike = [key for key in keys if key.strip().casefold() == field.strip().casefold()]
    if len(alike) == 1:
        return alike[0]
    raise DataError(
        f'the record has no key "{field}" (it has {", ".join(keys[:8]) or "none"}). Name the one '
        f"that holds the text with --data.text-field.{did_you_mean(field, keys)}"
    )


READERS: dict[str, Callable[[Path, DataConfig], Iterator[Document]]] = {
    ".txt": read_text,
    ".md": read_text,
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
}


def is_supported(path: Path) -> bool:
    return path.suffix.lower() in READERS


def read_documents(path: Path, config: DataConfig) -> Iterator[Document]:
    return READERS[path.suffix.lower()](path, config)


def reading_options(path: Path, config: DataConfig) -> list[str]:
    """All that decides a file's documents besides its bytes. Part of every cache key."""
    reader = READERS[path.suffix.lower()]
    return ["text"] if reader is read_text else ["jsonl", config.text_field]
