"""Opening a file's bytes, compressed or not."""

import gzip
import io
import sys
import zlib
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ENDINGS = (".gz", ".gzip", ".zst", ".zstd")
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError)
_LONGEST_WINDOW = 31  # as by `zstd --long=31`


def format_ending(path: Path) -> str:
    """`.jsonl` for corpus.JSONL.gz."""
    inner = Path(path.stem) if path.suffix.lower() in ENDINGS else path
    return inner.suffix.lower()


def open_bytes(path: Path) -> Any:
    """By content, since browsers unpack a download and keep its name."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(path)
    if magic in (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"):  # the second is pzstd's
        return zstd.open(
            path, options={zstd.DecompressionParameter.window_log_max: _LONGEST_WINDOW}
        )
    return path.open("rb")


def describe_damage(path: Path, error: BaseException) -> str:
    """Reads the file again, to count the lines that can be had."""
    line = 1
    try:
        with open_bytes(path) as stream:
            while block := stream.read1(io.DEFAULT_BUFFER_SIZE):
                line += block.count(b"\n")
    except DAMAGE:
        pass
    cause = "cut off" if isinstance(error, EOFError) else f"damaged ({error})"
    return f"{path}, line {line}: the archive is {cause}. Download or copy it again."
