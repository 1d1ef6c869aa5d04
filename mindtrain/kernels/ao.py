"""Importing torchao, which warns about compiled libraries of its own that we never call."""

import importlib.util
import logging
from contextlib import suppress


def import_quietly(module: str = "torchao") -> None:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        importlib.import_module(module)
    finally:
        logging.disable(before)


def import_before_transformers() -> None:
    """transformers imports these wherever torchao is installed, and would show the warnings."""
    if importlib.util.find_spec("torchao"):
        with suppress(Exception):  # It does without a broken one.
            import_quietly("torchao.prototype.mx_formats")
