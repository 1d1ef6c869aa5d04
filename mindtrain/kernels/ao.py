"""Importing torchao, which warns about compiled libraries of its own that we never call."""

import importlib.util
import logging
from contextlib import suppress


def import_quietly() -> None:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        importlib.import_module("torchao")
    finally:
        logging.disable(before)


def import_before_transformers() -> None:
    """transformers imports it wherever it is installed, and would show those warnings."""
    if importlib.util.find_spec("torchao"):
        with suppress(Exception):  # transformers does without a broken one.
            import_quietly()
