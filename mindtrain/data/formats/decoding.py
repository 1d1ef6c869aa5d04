"""Reading a file as text, whatever its compression, encoding and line ends.

The first bytes choose one of the standard decompressors, because xopen, fsspec and pyarrow refuse
a .gz file that a browser has already unpacked, and the last two also `zstd --long=31`.
"""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from mindtrain.data.formats import document
from mindtrain.data.formats.document import RecordError
from mindtrain.errors import DataError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

CHUNK_CHARS = 2**20
DOS_END_OF_FILE = "\x1a"
COMPRESSED_ENDINGS = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2", ".bzip2")
ARCHIVE_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, zstd.ZstdError, lzma.LZMAError)
# The largest window allows for files that were made with `zstd --long=31`.
_open_zstd = partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31})
_OPENERS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x50\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame of its own.
    b"\xfd7zXZ\0": lzma.open,
    # A text may start with BZh too, so the mark of the first block, or of the end, must follow.
    **{b"BZh%d%s" % (n, mark): bz2.open for n in range(1, 10) for mark in (b"1AY&SY", b"\x17rE8P")},
}

_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",  # It starts as UTF-16's mark does.
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
    (codecs.BOM_UTF8,): "utf-8-sig",
}
_WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
_EAST_ASIAN = ("gb18030", "cp950", "cp949", "cp932")
# Files that go by these names often use characters of the larger set.
_SUPERSETS = {"gbk": "gb18030", "gb2312": "gb18030", "big5": "cp950", "shift_jis": "cp932"}
_CONTROL_BYTE = re.compile(b"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_SAMPLE_BYTES = 2**16
_ENOUGH_CONFIDENCE = 0.15  # chardet's wrong guesses, on a few characters, reach 0.1.
# A decoder works ahead of its reader, so bad bytes are flagged in place to learn their line.
_BAD_BYTES, _FLAG_BAD_BYTES = "\udc80", "mindtrain.flag"
codecs.register_error(_FLAG_BAD_BYTES, lambda error: (_BAD_BYTES, error.end))


def format_ending(path: Path) -> str:
    """Returns `.jsonl` for corpus.JSONL.gz."""
    inner = Path(path.stem) if path.suffix.lower() in COMPRESSED_ENDINGS else path
    return inner.suffix.lower()


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        head = file.read(10)
    opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
    return opener(path) if opener else path.open("rb")


def open_text(path: Path, encoding: str | None) -> TextIO:
    return io.TextIOWrapper(open_bytes(path), _codec(path, encoding), errors=_FLAG_BAD_BYTES)


def read_chunks(path: Path, encoding: str | None) -> Iterator[str]:
    line = 1
    with open_text(path, encoding) as stream:
        while chunk := stream.read(CHUNK_CHARS):
            if (position := chunk.find(_BAD_BYTES)) >= 0:
                line += chunk.count("\n", 0, position)
                raise DataError(f"{path}, line {line}: {_bad_bytes_error(path, stream.encoding)}")
            line += chunk.count("\n")
            yield chunk


def read_lines(path: Path, encoding: str | None) -> Iterator[str | RecordError]:
    """Yields each line with its end, or else what is wrong with that line."""
    limit, error = document.MAX_RECORD_CHARS, None
    with open_text(path, encoding) as stream:
        while line := stream.readline(limit + 1):
            if len(line) > limit and not line.endswith("\n"):
                yield document.too_long()
                while line and not line.endswith("\n"):
                    line = stream.readline(CHUNK_CHARS)
            elif _BAD_BYTES in line:
                error = error or _bad_bytes_error(path, stream.encoding)
                yield error.with_traceback(None)
            else:
                # Files that were joined end to end keep their byte-order marks.
                yield line.lstrip("\ufeff").rstrip(DOS_END_OF_FILE)


def archive_error(path: Path, error: BaseException) -> DataError:
    """Reads the file again, to count the lines before the damage."""
    line = 1
    with suppress(OSError, *ARCHIVE_ERRORS), open_bytes(path) as stream:
        while block := stream.read1(io.DEFAULT_BUFFER_SIZE):
            line += block.count(b"\n")
    cause = "cut off" if isinstance(error, EOFError) else f"damaged ({error})"
    return DataError(f"{path}, line {line}: the archive is {cause}. Download or copy it again.")


def _codec(path: Path, encoding: str | None) -> str:
    """A Unicode file is read as it is, so that a folder may mix them with the named encoding."""
    with open_bytes(path) as stream:
        head = stream.read(4096)
    for boms, codec in _BYTE_ORDER_MARKS.items():
        if head.startswith(boms):
            return codec
    named = _superset(encoding or "utf-8")
    if wide := named if named in _WIDE else _wide_codec(head):
        return wide
    if named in ("utf-16", "utf-32"):
        return f"{named}-le"
    _check_is_text(path, head, encoding)
    if named == "utf-8" or _is_utf8(sample := _non_ascii_sample(path), named):
        return "utf-8-sig"
    if sample and named in _EAST_ASIAN:  # These read each other as garbage, without an error.
        likely, confidence = _likeliest(sample, (named, *_EAST_ASIAN))
        if _superset(likely) != named and confidence > _ENOUGH_CONFIDENCE:
            raise DataError(
                f"{path} looks like {likely}, not {encoding}. Convert it to UTF-8, or change "
                "--encoding."
            )
    return named


def _superset(encoding: str) -> str:
    name = codecs.lookup(encoding).name
    return _SUPERSETS.get(name, name)


def _wide_codec(head: bytes) -> str | None:
    """UTF-16 and UTF-32 without a byte-order mark show by the zero bytes of their ASCII.

    chardet cannot decide this: it takes a long line of Chinese in UTF-16 for Windows-1252.
    """

    def decoded(codec: str) -> str:
        with suppress(UnicodeDecodeError):
            return codecs.getincrementaldecoder(codec)().decode(head)
        return ""

    def ascii_count(codec: str) -> int:
        return len(re.findall("[\n -~]", text := decoded(codec))) - 2 * text.count("\0")

    if b"\0" not in head or 8 * len(_CONTROL_BYTE.findall(head)) < len(decoded("utf-8")):
        return None
    return best if ascii_count(best := max(_WIDE, key=ascii_count)) > 0 else None


def _likeliest(sample: bytes, candidates: tuple[str, ...]) -> tuple[str, float]:
    """Returns an encoding and its confidence from 0 to 1. The first candidate wins a tie.

    chardet's own choice in a tie is cp1251 for `café au lait`.
    """
    import chardet

    first = candidates[0]
    guesses = chardet.detect_all(
        sample, ignore_threshold=True, include_encodings=candidates, no_match_encoding=first
    )
    found = {
        codecs.lookup(guess["encoding"] or first).name: guess["confidence"] for guess in guesses
    }
    return max(found.items(), key=lambda item: (item[1], item[0] == first))


def _check_is_text(path: Path, head: bytes, encoding: str | None) -> None:
    """These files are valid UTF-8, so decoding alone would let them through."""
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if b"\x1b$B" in head and not encoding:
        raise DataError(f"{path}, line 1: this is not UTF-8 text. Add --encoding iso2022_jp.")
    if len(_CONTROL_BYTE.findall(head)) > max(4, len(head) / 4):
        raise DataError(
            f"{path}, line 1: this is not UTF-8 text. For UTF-16, add --encoding utf-16."
        )


def _non_ascii_sample(path: Path) -> bytes:
    with open_bytes(path) as stream:
        while block := stream.read(_SAMPLE_BYTES):
            if not block.isascii():
                return block + stream.read(_SAMPLE_BYTES)
    return b""


def _is_utf8(sample: bytes, named: str = "utf-8") -> bool:
    """Says whether the sample is UTF-8, a little damage aside, and not in the `named` encoding."""
    text = sample.decode(errors=_FLAG_BAD_BYTES)
    non_ascii, bad = re.sub(f"[\0-\x7f{_BAD_BYTES}]+", "", text), text.count(_BAD_BYTES)
    if named != "utf-8" and len(sample.decode(named, "replace")) == len(text):
        # Some GBK is valid UTF-8 too, as 平台 is ƽ̨, but its letters then fit no one alphabet.
        letters = re.sub("[\x80-\xff]", "", non_ascii)
        fitting = max(len(letters.encode(f"cp{page}", "ignore")) for page in range(1250, 1259))
        if fitting < 0.9 * len(letters):
            return False
    return len(non_ascii) > 4 * bad


def _bad_bytes_error(path: Path, codec: str) -> RecordError:
    """Damage may be skipped. A wrong encoding may not, as the lines that remain are garbled."""
    sample = _non_ascii_sample(path)
    problem = f"these bytes are not valid {codec.removesuffix('-sig').upper()} text."
    damaged = f"{problem} The file is damaged here: repair or remove this line."
    if codec.startswith(("utf-16", "utf-32")) or not sample or _is_utf8(sample):
        return RecordError("broken", damaged)
    likely, _ = _likeliest(sample, ("cp1252", "cp1251", *_EAST_ASIAN))
    if _superset(likely) == codec:
        return RecordError("broken", damaged)
    cure = f"If the file is whole, add --encoding {likely}, or the one that it was saved in."
    is_one_cut_character = sample.decode(errors=_FLAG_BAD_BYTES).count(_BAD_BYTES) == 1
    if is_one_cut_character and re.search(rb"[\xe0-\xef][\x80-\xbf][\0-\x7f]", sample):
        return RecordError("broken", f"{problem} Repair or remove this line. {cure}")
    return RecordError("miscoded", f"{problem} {cure}")
