"""Messages and progress for the user: on standard error, and from the first rank alone."""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from mindtrain.redaction import redact
from mindtrain.streams import discard, printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_SECONDS_OF_SILENCE = 30
_is_quiet = ContextVar("is_quiet", default=False)
_listeners: list[Callable[[str], None]] = []
_last_said = 0.0


class Report(Protocol):
    def __call__(self, done: float, note: str = "") -> None: ...


@functools.cache
def _console() -> "Console":
    from rich.console import Console

    class Surviving(Console):
        def on_broken_pipe(self) -> None:
            """Ctrl-C ends `tee` too, and the run has yet to save."""
            self.quiet = True
            discard(sys.stderr)

    # File names and users' text must never be read as markup.
    return Surviving(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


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
    global _last_said
    if _is_first_rank() and not _is_quiet.get():
        text, _last_said = printable(text), time.monotonic()
        with suppress(OSError):  # a terminal that has gone, or a log on a full disk
            if _bars.cache_info().currsize:  # The bar is drawn again below, and must be current.
                _bars().refresh()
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
def progress(label: str, total: float, start: int = 0, percent: bool = True) -> Iterator[Report]:
    """A bar on a terminal. Elsewhere a plain line ends a long silence, so that work shows life."""

    def caption(done: float, note: str) -> str:
        return f"{min(1, done / max(total, 1)):.0%} {note}".rstrip() if percent else note

    if not (_is_first_rank() and sys.stderr and sys.stderr.isatty()):
        began = time.monotonic()

        def report(done: float, note: str = "") -> None:
            if time.monotonic() - max(began, _last_said) >= _SECONDS_OF_SILENCE:
                say(f"{label} {caption(done, note)}")

        yield report
        return
    bars = _bars()
    outer = bars.task_ids[-1:]  # An inner task takes its place, so there is only ever one line.
    for task in outer:
        bars.update(task, visible=False)
    own = bars.add_task(label, total=total, completed=start, note=caption(start, ""))
    bars.start()
    try:
        yield lambda done, note="": bars.update(own, completed=done, note=caption(done, note))
    finally:
        bars.remove_task(own)
        for task in set(outer) & set(bars.task_ids):
            bars.update(task, visible=True)
        if not bars.task_ids:
            bars.stop()


@functools.cache
def _bars() -> "Progress":
    from rich.progress import BarColumn, Progress, TextColumn

    label, note = (
        TextColumn(f"{{task.{f}}}", markup=False) for f in ("description", "fields[note]")
    )
    return Progress(
        label, BarColumn(20), note, console=_console(), transient=True, refresh_per_second=2
    )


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


def format_perplexity(value: float) -> str:
    return f"{value:,.1f}" if value < 1e6 else f"{value:.1e}"


def format_quantity(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
