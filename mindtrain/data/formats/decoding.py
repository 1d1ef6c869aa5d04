"""Opening text files however they were saved, without ever garbling them."""

import codecs
import io
import re
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from mindtrain.data.formats.archives import open_bytes
from mindtrain.errors import DataError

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
    "cp949": "이다는의에을를가하고한지세요",
    "shift_jis": "のにはをたがでてとしれるい、。",
}
_CONTROL = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f]")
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
    likely = _likely_encoding(sample)
    if _SUPERSETS.get(likely or "", likely) == used:
        return f"{problem} The file is damaged here: repair or remove this line."
    return f"{problem} If the file is whole, add --encoding {likely or 'with its encoding'}."


def _encoding(path: Path, given: str | None) -> str:
    with open_bytes(path) as stream:
        head = stream.read(4096)
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    name = codecs.lookup(given or "utf-8").name
    if name.endswith(("-le", "-be")):
        return name
    if wide := _wide_encoding(head):
        return wide
    if name.startswith(("utf-16", "utf-32")):
        return f"{name}-le"
    _refuse_what_is_not_text(path, head, given)
    # A folder may mix the two, and UTF-8 read as GBK is garbage without an error.
    if name == "utf-8" or _is_mostly_utf8(sample := _first_non_ascii(path)):
        return "utf-8-sig"
    scores = _scores(sample)
    own = scores.get({"gbk": "gb18030", "gb2312": "gb18030", "cp950": "big5"}.get(name, name))
    if own is not None and max(scores.values()) > 4 * max(own, 1):
        raise DataError(
            f"{path} looks like {_likely_encoding(sample)}, not {given}. Convert it to UTF-8, or "
            "change --encoding."
        )
    return _SUPERSETS.get(name, name)


def _wide_encoding(head: bytes) -> str | None:
    """Without a mark, these show themselves by the zero bytes of spaces and line ends."""
    if b"\0" not in head:
        return None
    try:
        plain = codecs.getincrementaldecoder("utf-8")().decode(head)
        if len(_CONTROL.findall(plain)) < len(plain) / 8:  # text with a stray NUL
            return None
    except UnicodeDecodeError:
        pass
    counts = {}
    for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        with suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(name)().decode(head)
            counts[name] = len(re.findall("[\n -~]", text)) - 2 * text.count("\0")
    best = max(counts, key=counts.__getitem__, default=None)
    return best if best and counts[best] > 0 else None


def _refuse_what_is_not_text(path: Path, head: bytes, given: str | None) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if b"\x1b$B" in head and not given:
        raise DataError(f"{path}, line 1: this is not UTF-8 text. Add --encoding iso2022_jp.")
    if len(_CONTROL.findall(head.decode("latin-1"))) > max(4, len(head) / 4):
        raise DataError(
            f"{path}, line 1: this is not UTF-8 text. For UTF-16, add --encoding utf-16."
        )


def _first_non_ascii(path: Path) -> bytes:
    with open_bytes(path) as stream:
        while block := stream.read(_SAMPLE_BYTES):
            if not block.isascii():
                return block + stream.read(_SAMPLE_BYTES)
    return b""


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode(errors=_MARK_BAD_BYTES)
    if text.count(BAD_BYTES) == 1 and re.search(rb"[\xe0-\xef][\x80-\xbf][\0-\x7f]", sample):
        return True  # one character, cut short
    bad = text.count(BAD_BYTES)
    return len(text) - len(text.encode("ascii", "ignore")) - bad > 4 * bad


def _scores(sample: bytes) -> dict[str, int]:
    texts = {name: sample.decode(name, _MARK_BAD_BYTES) for name in _COMMONEST}
    return {
        name: sum(map(text.count, _COMMONEST[name])) - text.count(BAD_BYTES)
        for name, text in texts.items()
    }


def _likely_encoding(sample: bytes) -> str | None:
    scores = _scores(sample)
    best = max(scores, key=scores.__getitem__)
    # Asian encodings and Cyrillic give runs of high bytes, Western ones single accents.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    if sum(map(len, runs)) <= 1.5 * len(runs):
        return "cp1252"
    high = b"".join(runs)
    if len(high) > 16 and sum(byte >= 0xE0 for byte in high) > 0.8 * len(high):  # its lower case
        return "cp1251"
    # In a few characters there may be no common one, and here GBK is by far the likeliest.
    return best if scores[best] > 0 else "gb18030" if len(high) <= 16 else None
