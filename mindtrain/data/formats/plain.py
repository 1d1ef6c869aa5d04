"""A text file is one document."""

from collections.abc import Iterator
from pathlib import Path

from mindtrain.data.config import DataConfig
from mindtrain.data.formats.decoding import DOS_END_OF_FILE, read_chunks
from mindtrain.data.formats.document import Document, Item


def read_documents(path: Path, config: DataConfig) -> Iterator[Item]:
    yield Document(1, _without_outer_newlines(read_chunks(path, config.encoding)))


def _without_outer_newlines(chunks: Iterator[str]) -> Iterator[str]:
    """Editors add and drop these unasked, so they must not change the tokens."""
    held = None
    for chunk in chunks:
        # Files that were joined end to end keep their byte-order marks.
        chunk = chunk.replace("\n\ufeff", "\n")
        if text := chunk.lstrip("\n") if held is None else held + chunk:
            body = text.rstrip("\n" + DOS_END_OF_FILE)
            held = text[len(body) :]
            yield body
