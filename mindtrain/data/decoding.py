"""Opening text files however they were saved, without ever garbling them."""

import codecs
import io
import re
from pathlib import Path
from typing import TextIO

from mindtrain.errors import DataError

# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# A decoder works ahead of its reader. Marking bad bytes in place lets us name their line.
_MARK_BAD_BYTES = "mindtrain.mark"
_BAD_BYTES = "\udc80"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (_BAD_BYTES, error.end))


def open_text(path: Path) -> TextIO:
    """Without byte-order mark, and with plain line ends. Pass what is read to `check_decoded`."""
    stream = path.open("rb")
    return io.TextIOWrapper(stream, _encoding(stream.peek(4096)[:4096]), errors=_MARK_BAD_BYTES)


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if (position := text.find(_BAD_BYTES)) < 0:
        return
    line = first_line + text.count("\n", 0, position)
    # Chinese encodings give runs of bad bytes, Western ones single accents.
    alone = re.findall(f"(?<![^\0-\x7f]){_BAD_BYTES}(?![^\0-\x7f])", text)
    in_runs = 2 * len(alone) < text.count(_BAD_BYTES)
    raise DataError(
        f"{path}, line {line}: these bytes are not valid UTF-8 or UTF-16 text. If the file is "
        "whole and in an older encoding, convert it, for example with "
        f"iconv -f {'GB18030' if in_runs else 'CP1252'} -t UTF-8."
    )


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows itself by the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"
