"""A text file is one document."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.decoding import DOS_END_OF_FILE
from mindtrain.data.formats.document import Document, Item
from mindtrain.data.formats.lines import chunks


def read_text(path: Path, config: DataConfig) -> Iterator[Item]:
    yield Document(
        1, _without_outer_newlines(map(_without_joined_marks, chunks(path, config.encoding)))
    )


def _without_outer_newlines(chunks: Iterable[str]) -> Iterator[str]:
    """Editors add and drop these unasked, so they must not change the tokens."""
    held = None
    for chunk in chunks:
        text = chunk.lstrip("\n") if held is None else held + chunk
        if text:
            body = text.rstrip("\n" + DOS_END_OF_FILE)
            held = text[len(body) :]
            yield body


def _without_joined_marks(chunk: str) -> str:
    """Files that were joined end to end keep their byte-order marks."""
    return chunk.replace("\n\ufeff", "\n")
