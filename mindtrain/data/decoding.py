"""Opening text files however they were saved, without ever garbling them."""

import codecs
import io
from pathlib import Path
from typing import TextIO

from mindtrain.data.archives import open_bytes

DOS_END_OF_FILE = "\x1a"
# UTF-32 first: its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Files that go by these names often use characters of the larger set.
_SUPERSETS = {"gbk": "gb18030", "gb2312": "gb18030", "big5": "cp950", "shift_jis": "cp932"}
_COMMONEST = {
    "gb18030": "的一是不了在人有我他这中大来上国个到说们为，。",
    "big5": "的一是不了在人有我他這中大來上國個到說們為，。",
    "shift_jis": "のにはをたがでてとしれるい、。",
}
_SAMPLE_BYTES = 2**16
# A decoder works ahead of its reader. Marking bad bytes in place lets us name their line.
_MARK_BAD_BYTES = "mindtrain.mark"
BAD_BYTES = "\udc80"
codecs.register_error(_MARK_BAD_BYTES, lambda error: (BAD_BYTES, error.end))


def open_text(path: Path, encoding: str | None) -> TextIO:
    """Without byte-order mark, with plain line ends, and with BAD_BYTES for what is not text."""
    return io.TextIOWrapper(open_bytes(path), _encoding(path, encoding), errors=_MARK_BAD_BYTES)


def explain_bad_bytes(path: Path, given: str | None) -> str:
    sample, used = _first_non_ascii(path), _encoding(path, given)
    problem = f"these bytes are not valid {used.removesuffix('-sig').upper()} text."
    if used.startswith(("utf-16", "utf-32")) or _is_mostly_utf8(sample):
        return f"{problem} The file is damaged here: repair or remove this line."
    return f"{problem} If the file is whole, add --encoding {_likely_encoding(sample)}."


def _encoding(path: Path, given: str | None) -> str:
    with open_bytes(path) as stream:
        head = stream.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    name = codecs.lookup(given or "utf-8").name
    if name.endswith(("-le", "-be")):
        return name
    # Without a mark, UTF-16 shows itself by the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and max(even, odd) > 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    if name.startswith(("utf-16", "utf-32")):
        return f"{name}-le"
    # A folder may mix the two, and UTF-8 read as GBK is garbage without an error.
    if name == "utf-8" or _is_mostly_utf8(_first_non_ascii(path)):
        return "utf-8-sig"
    return _SUPERSETS.get(name, name)


def _first_non_ascii(path: Path) -> bytes:
    with open_bytes(path) as stream:
        while block := stream.read(_SAMPLE_BYTES):
            if not block.isascii():
                return block + stream.read(_SAMPLE_BYTES)
    return b""


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode(errors=_MARK_BAD_BYTES)
    bad = text.count(BAD_BYTES)
    return len(text) - len(text.encode("ascii", "ignore")) - bad > 4 * bad


def _likely_encoding(sample: bytes) -> str:
    texts = {name: sample.decode(name, _MARK_BAD_BYTES) for name in _COMMONEST}
    scores = {
        name: sum(map(text.count, _COMMONEST[name])) - text.count(BAD_BYTES)
        for name, text in texts.items()
    }
    best = max(scores, key=scores.__getitem__)
    # Chinese encodings give runs of high bytes, Western ones single accents.
    runs = bytes(b"x"[0] if byte > 127 else 32 for byte in sample).split()
    return best if scores[best] > 0 or sum(map(len, runs)) > 1.5 * len(runs) else "cp1252"
