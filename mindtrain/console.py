"""Messages and progress for the user: on standard error, and from the first rank alone."""

import codecs
import errno
import functools
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from mindtrain.errors import DataError
from mindtrain.redaction import redact

if TYPE_CHECKING:
    from rich.console import Console

_SECONDS_BETWEEN_PLAIN_LINES = 30
_OUR_SYMBOLS_IN_ASCII = str.maketrans({"×": "x", "…": "..."})
_is_quiet = ContextVar("is_quiet", default=False)
_listeners: list[Callable[[str], None]] = []


class Report(Protocol):
    def __call__(self, done: float, note: str = "") -> None: ...


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    class Surviving(Console):
        def on_broken_pipe(self) -> None:
            """Ctrl-C ends `tee` too, and the run has yet to save."""
            self.quiet = True
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    # File names and users' text must never be read as markup.
    return Surviving(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _SurvivingStream:
    """Discards what it is given once its terminal or pipe has closed."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Any, *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """No print, be it a library's or a user's, may end a run that has yet to save."""
    out, err = (stream and _SurvivingStream(stream) for stream in (sys.stdout, sys.stderr))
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


@contextmanager
def quietly() -> Iterator[None]:
    """For work whose messages the user gets anyway, when it is done for real."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if _is_first_rank() and not _is_quiet.get():
        with suppress(OSError):  # a terminal that has gone, or a log on a full disk
            _console().print(redact(text))
        for listener in _listeners:
            listener(text)


@contextmanager
def listening(listener: Callable[[str], None]) -> Iterator[None]:
    """Meanwhile it gets a copy of what is said, by any thread."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def progress(label: str, total: float, start: int = 0) -> Iterator[Report]:
    """A bar on a terminal; elsewhere a plain line now and then, so that long work shows life."""
    if not (_is_first_rank() and sys.stderr.isatty()):
        yield _plain_report(label, total)
        return
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    with bars.Progress(*columns, console=_console(), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total, completed=start, note="")
        yield lambda done, note="": bar.update(task, completed=done, note=note)


def _plain_report(label: str, total: float) -> Report:
    last_line = time.monotonic()

    def report(done: float, note: str = "") -> None:
        nonlocal last_line
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_PLAIN_LINES:
            last_line = time.monotonic()
            say(f"{label} {done / max(total, 1):.0%} {note}".rstrip())

    return report


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_count(count: float) -> str:
    size, letter = (1e9, "B") if count >= 1e9 else (1e6, "M")
    return f"{count / size:,.1f}{letter}" if count >= 1e6 else f"{count:,.0f}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 72 * 3600 else f"{seconds / 86400:.0f} days"
