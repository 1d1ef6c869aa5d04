"""Text in chunks, or in lines of bounded length."""

from collections.abc import Iterator
from pathlib import Path

from mindtrain.data.formats import document
from mindtrain.data.formats.decoding import BAD_BYTES, DOS_END_OF_FILE, explain_bad_bytes, open_text
from mindtrain.data.formats.document import RecordError
from mindtrain.errors import DataError

CHUNK_CHARS = 2**20


def chunks(path: Path, encoding: str | None) -> Iterator[str]:
    line = 1
    with open_text(path, encoding) as stream:
        while chunk := stream.read(CHUNK_CHARS):
            if (position := chunk.find(BAD_BYTES)) >= 0:
                line += chunk.count("\n", 0, position)
                raise DataError(f"{path}, line {line}: {explain_bad_bytes(path, encoding)}")
            line += chunk.count("\n")
            yield chunk


def lines(path: Path, encoding: str | None) -> Iterator[str | RecordError]:
    """One item a line: the line with its end, or what is wrong with it."""
    limit, explanation = document.MAX_RECORD_CHARS, ""
    with open_text(path, encoding) as stream:
        while line := stream.readline(limit + 1):
            if len(line) > limit and not line.endswith("\n"):
                yield document.too_long()
                while line and not line.endswith("\n"):
                    line = stream.readline(CHUNK_CHARS)
            elif BAD_BYTES in line:
                explanation = explanation or explain_bad_bytes(path, encoding)
                # Skipping would leave little of a file in the wrong encoding, and garble that.
                yield RecordError(
                    "miscoded" if "--encoding" in explanation else "broken", explanation
                )
            else:
                # Files that were joined end to end keep their byte-order marks.
                yield line.lstrip("\ufeff").rstrip(DOS_END_OF_FILE)
