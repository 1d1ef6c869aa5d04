"""Errors that the user can put right. The command line prints them without a traceback."""

import difflib
import errno
import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from mindtrain.redaction import redact


class MindtrainError(Exception):
    """Its message names the cause and the cure."""

    on_every_rank = False  # so that one of them reports it

    def __str__(self) -> str:
        return redact(super().__str__())


class ConfigError(MindtrainError):
    """A setting, or a combination of settings, that cannot be right."""


class NothingFitsError(ConfigError):
    """`flags` are the cheapest change that would fit. The command line shows them as a command."""

    flags = ""


class DataError(MindtrainError):
    """A data file, tokenizer or cache that cannot be used."""


class CheckpointError(MindtrainError):
    """A checkpoint or run folder that cannot be read or written."""


class RewardError(MindtrainError):
    """A reward has failed between two steps, so the run can still be saved."""

    on_every_rank = True


class PeerError(MindtrainError):
    """Another rank has failed."""


@contextmanager
def naming_role(role: str, flag: str) -> Iterator[None]:
    """A path that a run has saved does not tell the user what it was needed for."""
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"Cannot open the {role} ({flag}): {error}") from None


def why_disk_is_full(error: BaseException | None) -> str | None:
    """Libraries wrap the system's error in their own, or only quote it."""
    reasons = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]
    while error:
        if reason := next((reason for reason in reasons if reason in str(error)), None):
            return reason
        if isinstance(error, OSError) and re.search(r"\d requested and \d+ written", str(error)):
            return reasons[0]  # NumPy's words for it
        error = error.__cause__ or error.__context__
    return None


def require_extra(module: str, purpose: str, extra: str | None = None) -> None:
    if importlib.util.find_spec(module) is None:
        raise ConfigError(
            f"{purpose} needs {module}. Run: "
            f'pip install "mindtrain[{extra or module}]", or in a checkout: '
            f'pip install ".[{extra or module}]"'
        )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to an error, or nothing when the word is no typo of a known one."""
    meant = correct_typo(word, known)
    return f" Did you mean {meant}?" if meant else ""


def correct_typo(name: str, known: Iterable[str]) -> str | None:
    """Names that only look alike, as max_steps and eval_steps do, mean different things."""
    typos = [other for other in known if _is_typo(_words(name), _words(other))]
    return next(iter(difflib.get_close_matches(name, typos, n=1, cutoff=0)), None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.lower())


def _is_typo(typed: list[str], known: list[str]) -> bool:
    if len(typed) != len(known):  # A separator is missing, or one too many.
        return _is_misspelt("".join(typed), "".join(known), allow_several=False)
    # After a first word that fits, a short form is clear: grad_acc, max_seq_length.
    return all(
        _is_misspelt(a, b) or (index > 0 and _is_short_form(*sorted((a, b), key=len)))
        for index, (a, b) in enumerate(zip(typed, known, strict=True))
    )


def _is_short_form(short: str, long: str) -> bool:
    return len(short) >= 3 and long.startswith(short) and long.isalpha()


def _is_misspelt(a: str, b: str, allow_several: bool = True) -> bool:
    length = max(len(a), len(b))
    if a == b or length < 3 or re.findall(r"\d+", a) != re.findall(r"\d+", b):
        return a == b or (a.isalpha() and a == b[::-1])  # fp4 is no typo of fp8.
    start = _common_length(a, b)
    end = _common_length(a[start:][::-1], b[start:][::-1])
    wrong, right = a[start : len(a) - end], b[start : len(b) - end]
    if len(wrong) == 2 and wrong == right[::-1]:
        return True
    if len(wrong) <= 1 and len(right) <= 1:
        return start > 0 or length > 4 or not wrong  # ppo is no typo of dpo.
    is_long = allow_several and start > 0 and length >= 7
    return is_long and difflib.SequenceMatcher(None, a, b).ratio() >= 0.8


def _common_length(a: str, b: str) -> int:
    shorter = min(len(a), len(b))
    return next((index for index in range(shorter) if a[index] != b[index]), shorter)
