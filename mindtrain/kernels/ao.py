"""Importing torchao, which warns about compiled libraries of its own that we never call."""

import importlib
import logging


def import_quietly() -> None:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        importlib.import_module("torchao")
    finally:
        logging.disable(before)
