"""The standard streams, which may be closed, lost, in any encoding, or a terminal."""

import codecs
import errno
import io
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from mindtrain.errors import DataError

_OUR_SYMBOLS_IN_ASCII = str.maketrans({"×": "x", "…": "...", "±": "+-"})
_CONTROL_CHARACTER = re.compile(
    r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]"
)  # The last two reverse text.


def printable(text: str) -> str:
    """Spells out control characters, so that no file's text can give a terminal commands."""
    text = text.replace("\r\n", "\n")
    return _CONTROL_CHARACTER.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _Wrapper:
    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class PrintableStream(_Wrapper):
    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)


class _SurvivingStream(_Wrapper):
    """Discards what it is given once its terminal or pipe has closed."""

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE, errno.EBADF):
                raise
            discard(self._stream)


def discard(stream: Any) -> None:
    """What it still holds, and all that it gets from now on, goes nowhere."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def reopen_closed_streams() -> None:
    """Otherwise the next file takes a closed one's descriptor, and gets what libraries print."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, nowhere := Path(os.devnull).open(mode))  # noqa: SIM115
            os.set_inheritable(nowhere.fileno(), True)


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """No print, be it a library's or a user's, may end a run that has yet to save."""
    reopen_closed_streams()
    out, err = _SurvivingStream(sys.stdout), _SurvivingStream(sys.stderr)
    with redirect_stdout(out), redirect_stderr(err):
        yield


def _in_ascii(error: Any) -> tuple[str, int]:
    text = error.object[error.start : error.end].translate(_OUR_SYMBOLS_IN_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


def tolerate_any_encoding() -> None:
    """Output escapes what the console cannot show. Input keeps bad bytes, for `typed_text`."""
    codecs.register_error("mindtrain", _in_ascii)
    handlers = (sys.stdin, "surrogateescape"), (sys.stdout, "mindtrain"), (sys.stderr, "mindtrain")
    for stream, errors in handlers:
        if isinstance(stream, io.TextIOWrapper):
            with suppress(io.UnsupportedOperation):  # Our caller has already read from it.
                stream.reconfigure(errors=errors)


def typed_text(text: str, encoding: str) -> str:
    """Text with bytes that the console's encoding lacks is taken as UTF-8, or refused."""
    if not re.search("[\udc80-\udcff]", text):
        return text
    try:
        return text.encode(encoding, "surrogateescape").decode()
    except UnicodeError:
        raise DataError(
            f"The input {text!a:.60} is not valid {encoding}. Give it in UTF-8."
        ) from None
