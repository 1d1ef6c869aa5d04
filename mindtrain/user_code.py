"""A user's own Python functions: loading them from a file, and calling them with a time limit."""

import asyncio
import functools
import importlib.util
import inspect
import itertools
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.paths import expand_home, suggest_path

Function = Callable[..., Any]
_POLITE_INTERRUPTS = 5


class TimedOut(BaseException):
    """It is no Exception, so that the function's own handlers let it through."""


def split_name(name: str) -> tuple[str, str] | None:
    """Returns the file and the function of `file.py:function`, or None if it names no code."""
    file, _, function = name.rpartition(":")
    if file.lower().endswith(".py"):
        return file, function
    return (name, "") if name.lower().endswith(".py") else None


def load_functions(name: str) -> dict[str, Function]:
    """Takes `file.py:function`, or `file.py` for all the public functions that it defines."""
    if not (parts := split_name(name)):
        raise ConfigError(f"{name} names no Python function. Write it as FILE.py:FUNCTION.")
    path, wanted = expand_home(parts[0]).absolute(), parts[1]
    if not path.is_file():
        raise ConfigError(f"{path} does not exist.{suggest_path(path)}")
    module = _import(path, path.read_bytes())
    own: dict[str, Function] = {
        key: value
        for key, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and key[0] != "_"
    }
    if callable(function := getattr(module, wanted, None)):
        return {wanted: function}
    if wanted or not own:
        hint = did_you_mean(wanted, own) or f" It has: {', '.join(own) or 'none'}."
        raise ConfigError(f"{path} has no function {wanted}.{hint}".replace(" .", "."))
    return own


@functools.cache
def _import(path: Path, source: bytes) -> ModuleType:
    """A file runs once for all its functions, and again if it has been edited."""
    name = f"mindtrain_user_{path.stem}"
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__, sys.modules[name] = str(path), module
    if str(path.parent) not in sys.path:  # It may import its neighbours, as a script does.
        sys.path.append(str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise ConfigError(f"Cannot load {path}: {describe_failure(error, path)}") from None
    return module


def describe_failure(error: BaseException, file: str | Path | None) -> str:
    """Names the error, with the last line of this file that it passed through."""
    line, frame = getattr(error, "lineno", None), error.__traceback__
    while frame:
        line = frame.tb_lineno if frame.tb_frame.f_code.co_filename == str(file) else line
        frame = frame.tb_next
    place = f" in line {line}" if line else ""
    return f"{type(error).__name__}{place}: {str(error).strip():.300}".rstrip(".: ") + "."


def call_within(seconds: float, function: Function, /, *inputs: Any, **options: Any) -> Any:
    """Calls a plain or an async function. Raises TimedOut if it takes longer."""
    tasks: list[Future[Any]] = []

    def call() -> Any:
        if not inspect.iscoroutine(result := function(*inputs, **options)):
            return result
        tasks.append(asyncio.run_coroutine_threadsafe(result, _event_loop()))
        return tasks[0].result()

    # Checkers such as math-verify set alarms, which works only in the main thread.
    can_signal = threading.current_thread() is threading.main_thread() and hasattr(signal, "SIGURG")
    try:
        return (_interrupting if can_signal else _in_a_thread)(seconds, call)
    finally:
        for task in tasks:
            task.cancel()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """All calls share one, since a client or a lock works only in the loop of its first use."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit):  # The task that raised it has it as its result, too.
                loop.run_forever()

    threading.Thread(target=run, name="mindtrain-async-code", daemon=True).start()
    return loop


def _interrupting(seconds: float, call: Callable[[], Any]) -> Any:
    has_ended, main, tracer = threading.Event(), threading.get_ident(), sys.gettrace()
    caller, interrupts = sys._getframe(), itertools.count()

    def leave(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            raise TimedOut
        return None if event == "call" else leave

    def interrupt(_: int, frame: FrameType | None) -> None:
        if has_ended.is_set():
            return
        if next(interrupts) >= _POLITE_INTERRUPTS:
            # It retries after a bare `except`. Only an error within that handler ends the loop.
            while frame and frame is not caller:
                frame.f_trace, frame = leave, frame.f_back
            sys.settrace(leave)
        raise TimedOut

    def watch() -> None:
        pause = seconds
        while not has_ended.wait(pause):
            signal.pthread_kill(main, signal.SIGURG)
            pause = 0.1

    before = signal.signal(signal.SIGURG, interrupt)
    threading.Thread(target=watch, name="mindtrain-time-limit", daemon=True).start()
    try:
        return call()
    finally:
        has_ended.set()
        sys.settrace(tracer)
        signal.signal(signal.SIGURG, before or signal.SIG_DFL)


def _in_a_thread(seconds: float, call: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    (thread := threading.Thread(target=run, name="mindtrain-user-code", daemon=True)).start()
    thread.join(seconds)
    if not outcome.done():
        raise TimedOut
    return outcome.result()
