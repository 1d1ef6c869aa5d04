"""Pointwise work outside the blocks, compiled when the blocks are."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

Function = Callable[..., Any]
_compiler: ContextVar[Callable[[Function], Function] | None] = ContextVar("compiler", default=None)


def fusable(function: Function) -> Function:
    @functools.wraps(function)
    def call(*inputs: Any) -> Any:
        compiler = _compiler.get()
        return (compiler(function) if compiler else function)(*inputs)

    return call


@contextmanager
def fusing(compiler: Callable[[Function], Function]) -> Iterator[None]:
    token = _compiler.set(compiler)
    try:
        yield
    finally:
        _compiler.reset(token)
