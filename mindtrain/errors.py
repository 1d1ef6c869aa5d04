"""Errors that the user can put right. The command line prints them without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable

from mindtrain.redaction import redact


class MindtrainError(Exception):
    """Its message names the cause and the cure."""

    on_every_rank = False  # so that one of them reports it

    def __str__(self) -> str:
        return redact(super().__str__())


class ConfigError(MindtrainError):
    """A setting, or a combination of settings, that cannot be right."""


class DataError(MindtrainError):
    """A data file, tokenizer or cache that cannot be used."""


class CheckpointError(MindtrainError):
    """A checkpoint or run folder that cannot be read or written."""


class PeerError(MindtrainError):
    """Another rank has failed."""


def require_extra(module: str, purpose: str, extra: str | None = None) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"{purpose} needs {module}. Run: "
            f'pip install "mindtrain[{extra or module}]", or in a checkout: '
            f'pip install ".[{extra or module}]"'
        )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
